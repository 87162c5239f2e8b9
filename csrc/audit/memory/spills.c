#include "spills.h"

#include "grant/slices.h"
#include "tally.h"

static void change_spilled(const struct gpu *gpu, int64_t delta_bytes)
{
    mutex_lock(&process.tally_lock);
    for (size_t depth = 0; depth < slices.count; depth++) {
        struct vgpu_column *column = gpu->shares[depth].column;
        vgpu_tallies_change(&process.tenants[depth], column, column->totals.spills, COUNT_OF(column->totals.spills),
                            delta_bytes);
    }
    mutex_unlock(&process.tally_lock);
}

static void change_pinned(int64_t delta_bytes)
{
    for (const struct vgpu_tenant *tenant = process.tenants; tenant < process.tenants + slices.count; tenant++)
        __atomic_fetch_add(&tenant->ledger->slots[tenant->slot].host_bytes, (uint64_t)delta_bytes, __ATOMIC_RELAXED);
}

struct charge spills_note(const struct gpu *gpu, uint64_t bytes)
{
    change_spilled(gpu, (int64_t)bytes);
    for (size_t depth = 0; depth < slices.count; depth++)
        vgpu_ledger_note_spills(&process.tenants[depth], gpu->shares[depth].column);
    return (struct charge){.bytes = bytes, .gpu_index = (uint8_t)(gpu - process.gpus), .owner = OWNER_SPILLED};
}

struct charge spills_note_pinned(uint64_t bytes)
{
    change_pinned((int64_t)bytes);
    return (struct charge){.bytes = bytes, .owner = OWNER_PINNED};
}

void spills_forget(const struct charge *charge)
{
    if (charge->owner == OWNER_SPILLED)
        change_spilled(&process.gpus[charge->gpu_index], -(int64_t)charge->bytes);
    else
        change_pinned(-(int64_t)charge->bytes);
}
