#include "refusals.h"

#include "budget.h"
#include "log.h"
#include "size.h"

#define RETRY_WINDOW_NS (100 * MILLISECOND_NS)
#define LOG_INTERVAL_NS (5000 * MILLISECOND_NS)

static uint64_t mib_rounded_up(uint64_t bytes)
{
    return bytes / MIB + (bytes % MIB != 0);
}

void refusals_report(const struct refusal *refusal)
{
    const struct gpu *gpu = refusal->gpu;
    const struct share *share = &gpu->shares[refusal->depth];
    struct vgpu_refusal event = {
        .at_ns = sys_now_ns(),
        .request_bytes = refusal->request_bytes,
        .used_bytes = vgpu_ledger_sum(&process.tenants[refusal->depth], share->column, VGPU_USED),
        .limit_bytes = budget_limit_at(gpu, refusal->depth),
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

void refusals_note(struct refusal refusal)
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
        refusals_report(&refusal);
}
