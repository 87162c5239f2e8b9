#include "refusals.h"

#include "budget.h"
#include "grant/slices.h"
#include "holders.h"
#include "log.h"
#include "size.h"
#include "slice_limits.h"

#define RETRY_WINDOW_NS (100 * MILLISECOND_NS)
#define LOG_INTERVAL_NS (5000 * MILLISECOND_NS)

static bool is_time_to_log(uint64_t now_ns)
{
    uint64_t logged_at_ns = __atomic_load_n(&process.logged_refusal_at_ns, __ATOMIC_RELAXED);
    return log_threshold >= LOG_WARNING && now_ns - logged_at_ns >= LOG_INTERVAL_NS &&
           __atomic_compare_exchange_n(&process.logged_refusal_at_ns, &logged_at_ns, now_ns, false, __ATOMIC_RELAXED,
                                       __ATOMIC_RELAXED);
}

/* NULL for a slice that variables alone made. */
static const char *slice_name(uint32_t depth)
{
    const struct vgpu_grant *grant = slices.list[depth].grant;
    return grant->flags & VGPU_GRANT_FROM_ENVIRONMENT ? NULL : grant->name;
}

static void describe_slice(uint32_t depth, struct vgpu_text *text)
{
    vgpu_text_format(text, slice_name(depth) ? "slice '%q'" : "the slice", slice_name(depth));
}

static bool is_at_ceiling(const struct refusal *refusal)
{
    return refusal->shortage == SHORTAGE_AT_LIMIT &&
           limits_ceiling(refusal->gpu, refusal->depth) > limits_guaranteed(refusal->gpu, refusal->depth);
}

/* Names the setting that made the limit, and a value with which the request would have fitted. */
static void describe_fix(const struct refusal *refusal, const struct vgpu_refusal *event, struct vgpu_text *text)
{
    const struct gpu *gpu = refusal->gpu;
    uint64_t wanted_bytes = event->used_bytes + min_u64(event->request_bytes, VGPU_MAX_SIZE_BYTES);
    uint64_t needed_bytes = limits_needed(wanted_bytes, OWNER_APPLICATION);
    uint64_t needed_mib = (needed_bytes + MIB - 1) / MIB, needed_gib = (needed_mib + 1023) / 1024;
    uint64_t amount = needed_gib > 1 ? needed_gib : needed_mib;
    const char *unit = needed_gib > 1 ? "G" : "M";
    bool is_own_limit = !refusal->depth && gpu->own_limit_bytes == limits_ceiling(gpu, 0);
    if (gpu->total_bytes && needed_gib * 1024 * MIB > gpu->total_bytes - vgpu_held_back_bytes(gpu->total_bytes))
        vgpu_text_format(text, "use less: the whole GPU has %s", vgpu_size_text(gpu->total_bytes).text);
    else if (!is_own_limit && settings_get(&slices.at_start, "KUBERNETES_SERVICE_HOST"))
        vgpu_text_format(text, "use less, or give the container %lu %siB of GPU memory", amount, unit);
    else if (is_own_limit || !slice_name(refusal->depth))
        vgpu_text_format(text, "use less, or start with " LIMIT_VARIABLE "=%lu%s", amount, unit);
    else if (slices.is_login) /* it ends with the program, so there may be nothing left to resize */
        vgpu_text_format(text, "use less, or start it with vgpu-run --memory %lu%s if the admin allows that", amount,
                         unit);
    else
        vgpu_text_format(text, "use less, or run: vgpu resize %q --%smemory %lu%s", slice_name(refusal->depth),
                         is_at_ceiling(refusal) ? "max-" : "", amount, unit);
}

/* Why there was no loan, and the start of the advice. */
static const char *loan_problem(enum shortage shortage)
{
    switch (shortage) {
    case SHORTAGE_NO_AGENT:
        return "; no agent is running to lend it more (start vgpu agent, ";
    case SHORTAGE_CANNOT_ASK:
        return "; this process cannot ask for a loan, since the ledger could not grow (free 1 MiB in its file system, ";
    case SHORTAGE_NO_ANSWER:
        return "; the agent did not answer its request for a loan (see the agent's log, ";
    case SHORTAGE_NOTHING_TO_LEND:
        return "; the GPU has no free memory that it may borrow (try again later, ";
    case SHORTAGE_RECALLED:
        return "; its loan is being taken back (";
    default:
        return " (";
    }
}

static void describe_full_slice(const struct refusal *refusal, const struct vgpu_refusal *event, struct vgpu_text *text)
{
    const struct gpu *gpu = refusal->gpu;
    uint64_t limit_bytes =
        is_at_ceiling(refusal) ? limits_ceiling(gpu, refusal->depth) : limits_shown(gpu, refusal->depth);
    vgpu_text_format(text, "and ");
    describe_slice(refusal->depth, text);
    vgpu_text_format(text, " is using %s of its %s%s, ", vgpu_size_text(event->used_bytes).text,
                     is_at_ceiling(refusal) ? "ceiling of " : "", vgpu_size_text(limit_bytes).text);
    if (refusal->shortage == SHORTAGE_NOT_RETURNED || refusal->shortage == SHORTAGE_LENT_WITH_NO_AGENT) {
        vgpu_text_format(text, "but %s of that is lent and %s", vgpu_size_text(limits_lent(gpu, refusal->depth)).text,
                         refusal->shortage == SHORTAGE_NOT_RETURNED
                             ? "did not come back in time (see the agent's log; vgpu ps shows who borrows)"
                             : "no agent is running to get it back (start vgpu agent)");
        return;
    }
    vgpu_text_format(text, "of which %s is kept for the ROCm runtime%s",
                     vgpu_size_text(vgpu_reserve_bytes(limit_bytes)).text, loan_problem(refusal->shortage));
    describe_fix(refusal, event, text);
    vgpu_text_format(text, ")");
}

static void describe_full_card(const struct refusal *refusal, struct vgpu_text *text)
{
    const struct gpu *gpu = refusal->gpu;
    vgpu_text_format(text, "and ");
    describe_slice(0, text);
    vgpu_text_format(text, " has room, but the card refused it");
    uint64_t free_bytes = gpu->is_whole_card ? topology_card_free_bytes(refusal->card_asker, &gpu->node) : UINT64_MAX;
    if (free_bytes != UINT64_MAX)
        vgpu_text_format(text, " with %s free", vgpu_size_text(free_bytes).text);
    /* The driver has other limits: a cgroup's, and the memory that it keeps for page tables. */
    if (free_bytes != UINT64_MAX && free_bytes / 2 > refusal->request_bytes) {
        vgpu_text_format(text, " (see dmem.max and the kernel's log)");
        return;
    }
    holders_describe(refusal->card_asker, gpu, text);
    vgpu_text_format(text, " (vgpu ps shows what runs outside any slice; end that, or use another GPU)");
}

void refusals_report(const struct refusal *refusal)
{
    const struct gpu *gpu = refusal->gpu;
    const struct share *share = &gpu->shares[refusal->depth];
    struct vgpu_refusal event = {
        .at_ns = sys_now_ns(),
        .request_bytes = refusal->request_bytes,
        .used_bytes = vgpu_ledger_sum(&process.tenants[refusal->depth], share->column, VGPU_USED),
        .limit_bytes = limits_in_force(gpu, refusal->depth),
        .gpu_id = gpu->node.gpu_id,
    };
    /* The slices within the full one were refused too. A ledger counts only what a limit refused. */
    for (size_t depth = 0; !refusal->card_asker && depth <= refusal->depth; depth++)
        vgpu_ledger_note_refusal(&process.tenants[depth], gpu->shares[depth].column, event);
    if (!is_time_to_log(event.at_ns))
        return;

    char cause[640];
    struct vgpu_text text = vgpu_text_in(cause, sizeof cause);
    if (refusal->card_asker)
        describe_full_card(refusal, &text);
    else
        describe_full_slice(refusal, &event, &text);
    log_line(LOG_WARNING, "out of memory on GPU %lu: %s requested, %s", gpu->machine_index,
             vgpu_size_text(event.request_bytes).text, cause);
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
