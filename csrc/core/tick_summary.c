#include "tick_summary.h"

#include "ticks.h"

static void note_active(struct vgpu_tick_summary *summary, uint64_t at_ns)
{
    if (at_ns > summary->active_at_ns)
        summary->active_at_ns = at_ns;
}

static int add_process(int fd, uint32_t index, uint32_t slot, const struct vgpu_slot *owner,
                       struct vgpu_tick_summary *summary)
{
    uint64_t used;
    uint64_t offset = vgpu_column_offset(index) + offsetof(struct vgpu_column, counters[VGPU_USED]);
    int result = vgpu_file_read(fd, &used, sizeof used, offset + slot * sizeof used);
    if (result < 0 || used >> VGPU_COUNTER_BITS != owner->generation)
        return result;

    struct vgpu_tick tick;
    struct vgpu_tick_report report;
    /* With older shims alone, the file ends before the ticks. */
    result = vgpu_file_read(fd, &tick, sizeof tick, vgpu_tick_offset(index, slot));
    if (result < 0 || !vgpu_tick_describe(&tick, owner, sys_now_ns(), &report)) {
        summary->has_all_ticks = false;
        return result == VGPU_ERROR_DAMAGED ? 0 : result;
    }
    summary->has_all_ticks &= report.is_fresh;
    summary->has_any_tick |= report.is_fresh;
    summary->has_request |= report.wanted_bytes != 0;
    note_active(summary, report.activity.active_at_ns);
    return 0;
}

int vgpu_ticks_summarize(int fd, uint32_t gpu_id, struct vgpu_tick_summary *summary)
{
    *summary = (struct vgpu_tick_summary){.has_all_ticks = true};
    struct vgpu_ledger_head head;
    int result = vgpu_ledger_read_head(fd, &head);
    if (result < 0)
        return result;
    uint32_t index = 0;
    while (index < VGPU_MAX_GPUS && head.gpu_ids[index] && head.gpu_ids[index] != gpu_id)
        index++;
    bool has_column = index < VGPU_MAX_GPUS && head.gpu_ids[index];

    for (uint32_t slot = 0; slot < head.slot_count; slot++) {
        struct vgpu_slot owner;
        int is_live = vgpu_ledger_read_slot(fd, slot, &owner);
        if (is_live < 0)
            return is_live;
        if (!is_live)
            continue;
        summary->has_processes = true;
        note_active(summary, owner.joined_at_ns);
        if (has_column && (result = add_process(fd, index, slot, &owner, summary)) < 0)
            return result;
    }
    if (!has_column)
        return 0;

    /* The totals remember the work of processes that have ended. */
    uint64_t active_at_ns;
    result = vgpu_file_read(fd, &active_at_ns, sizeof active_at_ns,
                            vgpu_column_offset(index) + offsetof(struct vgpu_column, totals.activity.active_at_ns));
    if (result == 0)
        note_active(summary, min_u64(active_at_ns, sys_now_ns()));
    return result;
}
