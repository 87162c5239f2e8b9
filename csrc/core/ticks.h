/* What a process notes at its ticks, and how an outsider reads that. */
#ifndef VGPU_TICKS_H
#define VGPU_TICKS_H

#include "holdings.h"

/* A process counts as ticking for this long after its last tick. */
#define VGPU_FRESH_NS SECOND_NS

static inline uint64_t vgpu_tick_offset(size_t column_index, uint32_t slot)
{
    return vgpu_holdings_offset(VGPU_MAX_GPUS) + (column_index * VGPU_MAX_SLOTS + slot) * sizeof(struct vgpu_tick);
}

/* Backs, maps and clears this process's record for a column. NULL if the file cannot grow. */
struct vgpu_tick *vgpu_tick_claim(struct vgpu_tenant *tenant, const struct vgpu_column *column);

/* The stores are complete before any later load, so the caller can then read the grant again. */
void vgpu_tick_note_cus(struct vgpu_tick *tick, const struct vgpu_mask *cus);

/* Notes that there is work now, and that it ran for the last `busy_ns`, at most a second. Time that another process has
 * counted already is not counted again. Returns the milliseconds that it counted. */
uint64_t vgpu_activity_note(struct vgpu_activity *activity, uint64_t now_ns, uint64_t busy_ns);

/* Wakes the agent, which watches the file for writes. Stores through the mapping would not. */
void vgpu_ledger_ring(struct vgpu_tenant *tenant);

/* The rest is for readers, and trusts nothing. */

struct vgpu_activity_report {
    double busy_seconds, busy_ratio;
    uint64_t active_at_ns;
};

struct vgpu_tick_report {
    bool is_fresh;
    uint64_t wanted_bytes, asked_at_ns;
    struct vgpu_activity_report activity;
    struct vgpu_mask cus;
};

/* Reads the records of a column's first `slot_count` slots. Those beyond the end of the file are zeros. */
int vgpu_ticks_read(int fd, uint32_t index, uint32_t slot_count, struct vgpu_tick *ticks);

/* False if the record is not `owner`'s. Take `now_ns` after reading the record. */
bool vgpu_tick_describe(const struct vgpu_tick *tick, const struct vgpu_slot *owner, uint64_t now_ns,
                        struct vgpu_tick_report *report);
void vgpu_activity_describe(const struct vgpu_activity *activity, uint64_t now_ns, struct vgpu_activity_report *report);

#endif
