/* Making and reading a grant. */
#ifndef VGPU_GRANT_H
#define VGPU_GRANT_H

#include "file.h"
#include "region.h"

/* Fills in the head: no GPUs, no variables. */
void vgpu_grant_init(struct vgpu_grant *grant, uint64_t ledger_id);
int vgpu_grant_write(int fd, const struct vgpu_grant *grant);

/* The first fields of a grant, which are all that a process reads as it starts. */
struct vgpu_grant_summary {
    uint64_t magic;
    uint32_t version, flags;
    uint64_t ledger_id;
    uint32_t gpu_count, priority;
};
_Static_assert(sizeof(struct vgpu_grant_summary) == offsetof(struct vgpu_grant, overdraft_bytes), "the same fields");

/* `offset` is 0 in the grant's own file, or its place in a ledger. After a check, the grant is safe to map. */
int vgpu_grant_check(int fd, uint64_t offset, struct vgpu_grant_summary *summary);

/* Whether its numbers are in range and its strings end. */
bool vgpu_grant_is_sound(const struct vgpu_grant *grant);

/* Checks both. */
int vgpu_grant_read(int fd, uint64_t offset, struct vgpu_grant *grant);

static inline size_t vgpu_grant_bytes(uint32_t gpu_count)
{
    return offsetof(struct vgpu_grant, gpus) + gpu_count * sizeof(struct vgpu_grant_gpu);
}

#endif
