/* Writes this process's record of one GPU, in the ledger of each slice that it is in. */
#ifndef VGPU_NOTES_H
#define VGPU_NOTES_H

#include "grant/process.h"

void notes_set_cus(struct gpu *gpu, const struct vgpu_mask *cus);
void notes_set_ticked(const struct gpu *gpu, uint64_t now_ns);

/* There is work, which ran for the last `busy_ns`. */
void notes_add_activity(const struct gpu *gpu, uint64_t now_ns, uint64_t busy_ns);

/* The process has held its present memory for the last `elapsed_ms`. */
void notes_add_memory_use(const struct gpu *gpu, uint64_t elapsed_ms);

/* Wakes the agent, for the slices that it has to do with. */
void notes_ring(const struct gpu *gpu);

#endif
