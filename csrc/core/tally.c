#include "tally.h"

uint64_t vgpu_tallies_sum(const struct vgpu_column *column, const uint64_t *tallies, size_t count)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t tally = __atomic_load_n(&tallies[i], __ATOMIC_SEQ_CST);
        sum += vgpu_tally_counts(column, tally) ? vgpu_tally_bytes(tally) : 0;
    }
    return sum;
}

bool vgpu_tallies_change(const struct vgpu_tenant *tenant, const struct vgpu_column *column, uint64_t *tallies,
                         size_t count, int64_t delta_bytes)
{
    const uint64_t owner = vgpu_tally_of_tenant(tenant);
    const int64_t delta_pages = delta_bytes / (int64_t)PAGE_BYTES;
    for (size_t i = 0; i < count; i++) {
        uint64_t tally = __atomic_load_n(&tallies[i], __ATOMIC_SEQ_CST);
        if (!vgpu_tally_is_of(tally, owner))
            continue;
        int64_t pages = (int64_t)(tally & VGPU_TALLY_PAGES) + delta_pages;
        uint64_t changed = pages > 0 ? owner | min_u64((uint64_t)pages, VGPU_TALLY_PAGES) : 0;
        return __atomic_compare_exchange_n(&tallies[i], &tally, changed, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    }
    for (size_t i = 0; i < count && delta_pages > 0; i++) {
        uint64_t tally = __atomic_load_n(&tallies[i], __ATOMIC_SEQ_CST);
        if (!vgpu_tally_counts(column, tally) &&
            __atomic_compare_exchange_n(&tallies[i], &tally, owner | min_u64((uint64_t)delta_pages, VGPU_TALLY_PAGES),
                                        false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
            return true;
    }
    return false;
}
