/* A slice's limits of memory on one GPU, as its grant has them now. `depth` picks one of the nested slices. */
#ifndef VGPU_SLICE_LIMITS_H
#define VGPU_SLICE_LIMITS_H

#include "grant/process.h"
#include "grant/slices.h"
#include "size.h"

/* This process's own variables may tighten the innermost slice. */
static inline uint64_t limits_tightened(const struct gpu *gpu, size_t depth, uint64_t limit_bytes)
{
    return depth ? limit_bytes : min_u64(limit_bytes, gpu->own_limit_bytes);
}

static inline uint64_t limits_granted(const struct gpu *gpu, size_t depth)
{
    return __atomic_load_n(gpu->shares[depth].limit_bytes, __ATOMIC_SEQ_CST);
}

static inline uint64_t limits_lent(const struct gpu *gpu, size_t depth)
{
    const struct vgpu_grant_gpu *entry = gpu->shares[depth].entry;
    return entry ? __atomic_load_n(&entry->lent_bytes, __ATOMIC_SEQ_CST) : 0;
}

/* The loan, if it holds. Only a slice that has one reads the clock. */
static inline uint64_t limits_borrowed(const struct gpu *gpu, size_t depth)
{
    const struct vgpu_grant_gpu *entry = gpu->shares[depth].entry;
    uint64_t borrowed_bytes = entry ? __atomic_load_n(&entry->borrowed_bytes, __ATOMIC_SEQ_CST) : 0;
    return borrowed_bytes && vgpu_grant_loans_hold(slices.list[depth].grant, sys_now_ns()) ? borrowed_bytes : 0;
}

static inline uint64_t limits_guaranteed(const struct gpu *gpu, size_t depth)
{
    return limits_tightened(gpu, depth, limits_granted(gpu, depth));
}

/* The guarantee, less what others hold of it. A raise stores `lent_bytes` first, so it is read last. */
static inline uint64_t limits_unlent(const struct gpu *gpu, size_t depth)
{
    uint64_t granted_bytes = limits_granted(gpu, depth);
    return limits_tightened(gpu, depth, subtract_or_zero(granted_bytes, limits_lent(gpu, depth)));
}

/* What the slice may hold now. One that is recalled stops growing, also within its loan. */
static inline uint64_t limits_in_force(const struct gpu *gpu, size_t depth)
{
    uint64_t granted_bytes = limits_granted(gpu, depth);
    uint64_t unlent_bytes = subtract_or_zero(granted_bytes, limits_lent(gpu, depth));
    bool is_recalled = slice_has_flag(&slices.list[depth], VGPU_GRANT_RECALLED);
    return limits_tightened(gpu, depth, add_or_most(unlent_bytes, is_recalled ? 0 : limits_borrowed(gpu, depth)));
}

/* The size of the card that programs see. What is lent comes back when they need it, so it counts. */
static inline uint64_t limits_shown(const struct gpu *gpu, size_t depth)
{
    return limits_tightened(gpu, depth, add_or_most(limits_granted(gpu, depth), limits_borrowed(gpu, depth)));
}

/* How far a loan may raise the limit. */
static inline uint64_t limits_ceiling(const struct gpu *gpu, size_t depth)
{
    const struct vgpu_grant_gpu *entry = gpu->shares[depth].entry;
    uint64_t max_bytes = entry ? __atomic_load_n(&entry->max_bytes, __ATOMIC_SEQ_CST) : 0;
    uint64_t granted_bytes = limits_granted(gpu, depth);
    return limits_tightened(gpu, depth, max_bytes > granted_bytes ? max_bytes : granted_bytes);
}

/* The part of a limit that this owner may fill. The rest is the runtime's reserve. */
static inline uint64_t limits_usable(uint64_t limit_bytes, enum owner owner)
{
    return owner == OWNER_RUNTIME ? limit_bytes : limit_bytes - vgpu_reserve_bytes(limit_bytes);
}

/* A limit of which this owner may fill `bytes`. The reserve grows with the limit: it is a seventh of the rest. */
static inline uint64_t limits_needed(uint64_t bytes, enum owner owner)
{
    return owner == OWNER_RUNTIME ? bytes : bytes + min_u64(vgpu_reserve_bytes(VGPU_UNLIMITED), bytes / 7 + 1);
}

#endif
