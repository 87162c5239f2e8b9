/* Tallies: amounts that belong to one process and end with it, for figures that have no counter of their own.
 *
 * A tally names its owner's slot and generation. It counts only while that generation stands in the column's counters,
 * so whoever reaps or takes over the slot ends its tallies too, even a shim that has never heard of them.
 */
#ifndef VGPU_TALLY_H
#define VGPU_TALLY_H

#include "ledger.h"

static inline uint64_t vgpu_tally_owner(uint64_t generation, uint32_t slot)
{
    return generation << VGPU_COUNTER_BITS | (uint64_t)slot << VGPU_TALLY_SLOT_SHIFT;
}

static inline uint64_t vgpu_tally_of_tenant(const struct vgpu_tenant *tenant)
{
    return vgpu_tally_owner(tenant->tag >> VGPU_COUNTER_BITS, tenant->slot);
}

static inline bool vgpu_tally_is_of(uint64_t tally, uint64_t owner)
{
    return tally >> VGPU_TALLY_SLOT_SHIFT == owner >> VGPU_TALLY_SLOT_SHIFT;
}

static inline uint32_t vgpu_tally_slot(uint64_t tally)
{
    return (tally >> VGPU_TALLY_SLOT_SHIFT) % VGPU_MAX_SLOTS;
}

static inline uint64_t vgpu_tally_bytes(uint64_t tally)
{
    return (tally & VGPU_TALLY_PAGES) * PAGE_BYTES;
}

static inline bool vgpu_tally_counts(const struct vgpu_column *column, uint64_t tally)
{
    const uint64_t *counter = &column->counters[VGPU_USED][vgpu_tally_slot(tally)];
    return tally >> VGPU_COUNTER_BITS && !((__atomic_load_n(counter, __ATOMIC_SEQ_CST) ^ tally) >> VGPU_COUNTER_BITS);
}

uint64_t vgpu_tallies_sum(const struct vgpu_column *column, const uint64_t *tallies, size_t count);

/* Changes this process's tally in a list, by whole pages; from one thread at a time. False if the list is full. */
bool vgpu_tallies_change(const struct vgpu_tenant *tenant, const struct vgpu_column *column, uint64_t *tallies,
                         size_t count, int64_t delta_bytes);

#endif
