/* Making, reading and resizing a grant. */
#ifndef VGPU_GRANT_H
#define VGPU_GRANT_H

#include "file.h"
#include "region.h"

/* Fills in the head: no GPUs, no variables. */
void vgpu_grant_init(struct vgpu_grant *grant, uint64_t ledger_id);
int vgpu_grant_write(int fd, const struct vgpu_grant *grant);

/* Reads and checks the grant at `offset`: 0 in its own file, or its place in a ledger. */
int vgpu_grant_read(int fd, uint64_t offset, struct vgpu_grant *grant);

/* Changes one limit, at once for every process that has the grant mapped. */
int vgpu_grant_set_limit(int fd, uint32_t gpu_index, uint64_t limit_bytes);

static inline size_t vgpu_grant_bytes(uint32_t gpu_count)
{
    return offsetof(struct vgpu_grant, gpus) + gpu_count * sizeof(struct vgpu_grant_gpu);
}

#endif
