#include "budget.h"

#include "buffers.h"
#include "grant/slices.h"
#include "log.h"
#include "size.h"

#define BLOCK_BYTES (2 * MIB) /* what the runtime rounds an allocation up to */
#define RETRY_WINDOW_NS (100 * MILLISECOND_NS)
#define LOG_INTERVAL_NS (5000 * MILLISECOND_NS)

static uint64_t limit_at(const struct gpu *gpu, size_t depth)
{
    uint64_t limit_bytes = __atomic_load_n(gpu->shares[depth].limit_bytes, __ATOMIC_RELAXED);
    return depth ? limit_bytes : min_u64(limit_bytes, gpu->own_limit_bytes);
}

static uint64_t application_ceiling(uint64_t limit_bytes)
{
    return limit_bytes - vgpu_reserve_bytes(limit_bytes);
}

static void change(const struct gpu *gpu, size_t depth, enum vgpu_counter kind, int64_t delta_bytes)
{
    vgpu_ledger_change(&process.tenants[depth], gpu->shares[depth].column, kind, delta_bytes);
}

static enum vgpu_counter counter_of(enum owner owner)
{
    return owner == OWNER_RUNTIME ? VGPU_RUNTIME : VGPU_MANAGED;
}

/* Returns the slice's use with the charge, or 0 if it does not fit. */
static uint64_t claim_in_slice(const struct gpu *gpu, size_t depth, struct charge *charge)
{
    struct vgpu_tenant *tenant = &process.tenants[depth];
    struct vgpu_column *column = gpu->shares[depth].column;
    bool is_runtime = charge->owner == OWNER_RUNTIME;
    uint64_t limit_bytes = limit_at(gpu, depth);
    uint64_t ceiling_bytes = is_runtime ? limit_bytes : application_ceiling(limit_bytes);

    uint64_t used_bytes = vgpu_ledger_reserve(tenant, column, VGPU_USED, charge->bytes, ceiling_bytes);
    if (used_bytes)
        return used_bytes;
    vgpu_ledger_reap(tenant, column);
    used_bytes = vgpu_ledger_reserve(tenant, column, VGPU_USED, charge->bytes, ceiling_bytes);
    if (used_bytes || !is_runtime || charge->bytes > VGPU_OVERDRAFT_REQUEST_BYTES)
        return used_bytes;

    /* The overdraft has a counter of its own, so that it is there also after a limit was lowered far below use. */
    if (!vgpu_ledger_reserve(tenant, column, VGPU_OVERDRAFT, charge->bytes, slices.list[depth].grant->overdraft_bytes))
        return 0;
    charge->overdrawn_depths |= (uint8_t)(1U << depth);
    change(gpu, depth, VGPU_USED, (int64_t)charge->bytes);
    return vgpu_ledger_sum(tenant, column, VGPU_USED);
}

/* The parts go before the whole, so that a reader never finds more of them than there is. */
static void refund_slices(const struct charge *charge, size_t slice_count)
{
    const struct gpu *gpu = &process.gpus[charge->gpu_index];
    for (size_t depth = 0; depth < slice_count; depth++) {
        if (charge->owner != OWNER_APPLICATION)
            change(gpu, depth, counter_of(charge->owner), -(int64_t)charge->bytes);
        change(gpu, depth, VGPU_USED, -(int64_t)charge->bytes);
        if (charge->overdrawn_depths >> depth & 1)
            change(gpu, depth, VGPU_OVERDRAFT, -(int64_t)charge->bytes);
    }
}

static void change_host_memory(int64_t delta_bytes)
{
    for (const struct vgpu_tenant *tenant = process.tenants; tenant < process.tenants + slices.count; tenant++)
        __atomic_fetch_add(&tenant->ledger->slots[tenant->slot].host_bytes, (uint64_t)delta_bytes, __ATOMIC_RELAXED);
}

struct charge budget_note_host_memory(uint64_t bytes)
{
    change_host_memory((int64_t)bytes);
    return (struct charge){.bytes = bytes, .owner = OWNER_HOST};
}

void budget_refund(const struct charge *charge)
{
    if (charge->owner == OWNER_HOST)
        change_host_memory(-(int64_t)charge->bytes);
    else
        refund_slices(charge, slices.count);
}

static uint64_t mib_rounded_up(uint64_t bytes)
{
    return bytes / MIB + (bytes % MIB != 0);
}

static void report_refusal(const struct refusal *refusal)
{
    const struct gpu *gpu = refusal->gpu;
    const struct share *share = &gpu->shares[refusal->depth];
    struct vgpu_refusal event = {
        .at_ns = sys_now_ns(),
        .request_bytes = refusal->request_bytes,
        .used_bytes = vgpu_ledger_sum(&process.tenants[refusal->depth], share->column, VGPU_USED),
        .limit_bytes = limit_at(gpu, refusal->depth),
        .gpu_id = gpu->node.gpu_id,
    };
    /* The slices within the full one were refused too. */
    for (size_t depth = 0; depth <= refusal->depth; depth++)
        vgpu_ledger_note_refusal(&process.tenants[depth], gpu->shares[depth].column, event);

    uint64_t logged_at_ns = __atomic_load_n(&process.logged_refusal_at_ns, __ATOMIC_RELAXED);
    if (event.at_ns - logged_at_ns < LOG_INTERVAL_NS ||
        !__atomic_compare_exchange_n(&process.logged_refusal_at_ns, &logged_at_ns, event.at_ns, false, __ATOMIC_RELAXED,
                                     __ATOMIC_RELAXED))
        return;
    log_line(LOG_WARNING,
             "out of memory on GPU %lu: %lu MiB requested, %lu MiB in use, limit %lu MiB (%lu MiB of it is kept for "
             "the ROCm runtime)",
             (uint64_t)gpu->shares[0].grant_index, mib_rounded_up(event.request_bytes),
             mib_rounded_up(event.used_bytes), event.limit_bytes / MIB, vgpu_reserve_bytes(event.limit_bytes) / MIB);
}

static void refuse(struct refusal refusal)
{
    struct mark *mark = mark_for(MARK_ALLOCATING);
    if (mark) {
        mark->refusal = refusal;
        return;
    }
    /* ROCr asks twice for everything. */
    uint64_t now_ns = sys_now_ns();
    uint64_t last_ns = __atomic_exchange_n(&refusal.gpu->last_refused_at_ns, now_ns, __ATOMIC_RELAXED);
    uint64_t last_bytes =
        __atomic_exchange_n(&refusal.gpu->last_refused_bytes, refusal.request_bytes, __ATOMIC_RELAXED);
    if (last_bytes == refusal.request_bytes && now_ns - last_ns < RETRY_WINDOW_NS)
        __atomic_store_n(&refusal.gpu->last_refused_bytes, 0, __ATOMIC_RELAXED);
    else
        report_refusal(&refusal);
}

int budget_end_call(struct mark_scope scope, int status)
{
    if (status && scope.mark && scope.mark->refusal.gpu && !(scope.outer_reasons & MARK_ALLOCATING))
        report_refusal(&scope.mark->refusal);
    mark_leave(scope);
    return status;
}

bool budget_claim(struct gpu *gpu, enum owner owner, uint64_t bytes, struct claim *claim)
{
    buffers_settle();
    claim->charge =
        (struct charge){.bytes = bytes, .gpu_index = (uint8_t)(gpu - process.gpus), .owner = (uint8_t)owner};
    for (uint32_t depth = 0; depth < slices.count; depth++) {
        if (!(claim->slice_used_bytes[depth] = claim_in_slice(gpu, depth, &claim->charge))) {
            refund_slices(&claim->charge, depth);
            refuse((struct refusal){gpu, bytes, depth});
            return false;
        }
        if (owner != OWNER_APPLICATION)
            change(gpu, depth, counter_of(owner), (int64_t)bytes);
    }
    return true;
}

void budget_confirm(const struct claim *claim)
{
    const struct gpu *gpu = &process.gpus[claim->charge.gpu_index];
    for (size_t depth = 0; depth < slices.count; depth++) {
        struct vgpu_tenant *tenant = &process.tenants[depth];
        struct vgpu_column *column = gpu->shares[depth].column;
        vgpu_ledger_note_use(tenant, column, claim->slice_used_bytes[depth]);
        if (!(claim->charge.overdrawn_depths >> depth & 1))
            continue;
        uint64_t excess_bytes = subtract_or_zero(claim->slice_used_bytes[depth], limit_at(gpu, depth));
        vgpu_ledger_note_overdraft(column, min_u64(excess_bytes, vgpu_ledger_sum(tenant, column, VGPU_OVERDRAFT)));
    }
}

uint64_t budget_limit_bytes(const struct gpu *gpu)
{
    uint64_t limit_bytes = VGPU_UNLIMITED;
    for (size_t depth = 0; depth < slices.count; depth++)
        limit_bytes = min_u64(limit_bytes, limit_at(gpu, depth));
    return limit_bytes;
}

static uint64_t live_use(struct gpu *gpu, size_t depth)
{
    struct vgpu_tenant *tenant = &process.tenants[depth];
    struct vgpu_column *column = gpu->shares[depth].column;
    if (!column && !(column = vgpu_ledger_find(tenant, gpu->node.gpu_id)))
        return 0;
    vgpu_ledger_reap(tenant, column);
    return vgpu_ledger_sum(tenant, column, VGPU_USED);
}

uint64_t budget_used_bytes(struct gpu *gpu)
{
    buffers_settle();
    return live_use(gpu, 0);
}

uint64_t budget_room_bytes(struct gpu *gpu)
{
    buffers_settle();
    uint64_t room_bytes = VGPU_UNLIMITED;
    for (size_t depth = 0; depth < slices.count; depth++)
        room_bytes =
            min_u64(room_bytes, subtract_or_zero(application_ceiling(limit_at(gpu, depth)), live_use(gpu, depth)));
    return room_bytes - room_bytes % BLOCK_BYTES;
}

uint64_t budget_free_bytes(const struct library *library, struct gpu *gpu, uint64_t driver_free_bytes)
{
    if (gpu->is_whole_card)
        driver_free_bytes = min_u64(driver_free_bytes, topology_card_free_bytes(library, &gpu->node));
    return min_u64(budget_room_bytes(gpu), driver_free_bytes - driver_free_bytes % BLOCK_BYTES);
}
