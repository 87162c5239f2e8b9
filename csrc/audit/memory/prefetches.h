/* Ordinary memory that KFD's SVM call moves into VRAM, with no allocation: queues' save areas, and prefetches.
 *
 * A move that the slice has no room for is left out, and the memory stays in the host. The driver does the same when
 * the card is full, so no caller takes that for an error.
 */
#ifndef VGPU_PREFETCHES_H
#define VGPU_PREFETCHES_H

#include "kernel.h"

int prefetches_set_attributes(const struct driver_call *call);

/* Refunds prefetched memory that has been unmapped, which libc does out of our sight. */
void prefetches_settle(void);

/* Warns if the call turned on page faults that move memory into VRAM, which nothing can charge. */
void prefetches_note_xnack_mode(int32_t mode);

#endif
