#include "notes.h"

#include "grant/slices.h"
#include "ticks.h"

void notes_set_cus(struct gpu *gpu, const struct vgpu_mask *cus)
{
    gpu->compute.noted_cus = *cus;
    for (const struct share *share = gpu->shares; share < gpu->shares + slices.count; share++)
        if (share->tick)
            vgpu_tick_note_cus(share->tick, cus);
}

void notes_set_ticked(const struct gpu *gpu, uint64_t now_ns)
{
    for (const struct share *share = gpu->shares; share < gpu->shares + slices.count; share++) {
        __atomic_store_n(&share->tick->ticked_at_ns, now_ns, __ATOMIC_RELAXED);
        if (process.has_ticked && !__atomic_load_n(&share->column->totals.has_ticked, __ATOMIC_RELAXED))
            __atomic_store_n(&share->column->totals.has_ticked, 1, __ATOMIC_RELAXED);
    }
}

void notes_add_activity(const struct gpu *gpu, uint64_t now_ns, uint64_t busy_ns)
{
    for (const struct share *share = gpu->shares; share < gpu->shares + slices.count; share++) {
        vgpu_activity_note(&share->tick->activity, now_ns, busy_ns);
        uint64_t busy_ms = vgpu_activity_note(&share->column->totals.activity, now_ns, busy_ns);
        uint64_t busy_cu_ms = busy_ms * vgpu_mask_count(&gpu->compute.allowance.cus);
        __atomic_fetch_add(&share->column->totals.busy_cu_ms, busy_cu_ms, __ATOMIC_RELAXED);
    }
}

void notes_add_memory_use(const struct gpu *gpu, uint64_t elapsed_ms)
{
    for (size_t depth = 0; depth < slices.count; depth++) {
        struct vgpu_column *column = gpu->shares[depth].column;
        const uint64_t *counter = &column->counters[VGPU_USED][process.tenants[depth].slot];
        uint64_t used_mib = (__atomic_load_n(counter, __ATOMIC_RELAXED) & VGPU_COUNTER_BYTES) / MIB;
        __atomic_fetch_add(&column->totals.used_mib_ms, used_mib * elapsed_ms, __ATOMIC_RELAXED);
    }
}

void notes_ring(const struct gpu *gpu)
{
    for (size_t depth = 0; depth < slices.count; depth++) {
        const struct vgpu_grant_gpu *entry = gpu->shares[depth].entry;
        if (slice_has_flag(&slices.list[depth], VGPU_GRANT_ELASTIC) ||
            (entry && __atomic_load_n(&entry->lent_bytes, __ATOMIC_RELAXED)))
            vgpu_ledger_ring(&process.tenants[depth]);
    }
}
