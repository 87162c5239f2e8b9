/* Keeps the compute queues, and the ledgers' note of their CUs, in step with the grants. Call these under
 * `process.queue_lock`. */
#ifndef VGPU_FOLLOW_H
#define VGPU_FOLLOW_H

#include "grant/process.h"
#include "kernel.h"

/* Applies what has changed in the grants. `site` is the way to the driver; it may be NULL while there is no queue. */
void follow_grants(const struct site *site, struct gpu *gpu, uint64_t now_ns);

/* Sends a queue the CUs that it should have, if they have changed. Returns as ioctl does. */
int follow_with_mask(const struct site *site, struct queue *queue);

/* Whether the queue should be paused, and what to send for the program's percentage and priority. */
bool follow_should_pause(const struct queue *queue);
uint32_t follow_percentage(const struct queue *queue, bool is_paused);
uint32_t follow_priority(const struct queue *queue);

/* Whether the largest cooperative grid that the program was promised fits on the slice's own CUs. */
bool follow_fits_cooperative_grids(const struct gpu *gpu);

/* Notes the CUs that are still in use, after a queue has gone or has failed to take its mask. */
void follow_note_cus(struct gpu *gpu);

/* The runtime has shut down, so the process needs no CUs beyond those of the queues that it left behind. */
void follow_let_go(struct gpu *gpu);

#endif
