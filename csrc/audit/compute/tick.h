/* The tick: this process's regular turn to follow its grants, and to note whether its queues have work. */
#ifndef VGPU_TICK_H
#define VGPU_TICK_H

#include "grant/process.h"

/* Gets the records in the ledgers and notes the first CUs, once the process has its slots. False, with the cause in
 * `problem`, if it could never run. */
bool tick_join(const struct library *library, struct vgpu_text *problem);

/* Ticks, unless the last one was a moment ago. Returns the milliseconds until the next. */
uint32_t tick_run(const struct site *site);

/* A runtime has set up the thread that will tick, or has ended it. `fd` is its descriptor of the driver. */
void tick_expect(void);
void tick_stop(int fd);

#endif
