/* The CUs and the priority that the grants allow at this moment. */
#ifndef VGPU_ALLOWANCE_H
#define VGPU_ALLOWANCE_H

#include "process.h"

/* Changes whenever the allowance may have, and is cheap. `loans_at_ns` is now, or 0 for a process that borrows none. */
uint64_t allowance_signature(const struct gpu *gpu, uint64_t loans_at_ns);

/* False if a grant is being written, or makes no sense. Call it under `process.queue_lock`. */
bool allowance_read(struct gpu *gpu, uint64_t loans_at_ns, struct allowance *allowance);

#endif
