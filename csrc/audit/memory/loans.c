#include "loans.h"

#include "slice_limits.h"
#include "ticks.h"

#define ANSWER_NS (2 * SECOND_NS)
#define RECALL_MARGIN_NS (2 * SECOND_NS)
#define LONGEST_RECALL_NS (86400 * SECOND_NS)
/* ROCr asks twice for everything, and HIP may ask again. Those retries do not wait anew. */
#define RETRY_WINDOW_NS (100 * MILLISECOND_NS)
#define FIRST_POLL_NS (MILLISECOND_NS / 4)
#define LONGEST_POLL_NS (5 * MILLISECOND_NS)

/* One request's wait. Times other than `asked_at_ns` are since boot, so that setting the clock changes no deadline. */
struct wait {
    const struct loan_request *request;
    struct share *share;
    const struct vgpu_grant *grant;
    uint64_t wanted_bytes, asked_at_ns; /* as in the ledger */
    uint64_t started_ns, lent_until_ns;
    uint64_t agent_missed_ns; /* since when there has been none, or 0 */
    bool has_missed_agent;
};

/* The limit with which the request would fit now, or 0 if that is above the ceiling. */
static uint64_t limit_to_ask_for(const struct loan_request *request)
{
    const struct gpu *gpu = request->gpu;
    uint64_t total_bytes = add_or_most(
        vgpu_ledger_sum(&process.tenants[request->depth], gpu->shares[request->depth].column, VGPU_USED),
        request->bytes);
    uint64_t most_bytes = limits_guaranteed(gpu, request->depth);
    if (total_bytes > limits_usable(most_bytes, request->owner))
        most_bytes = limits_ceiling(gpu, request->depth);
    if (total_bytes > limits_usable(most_bytes, request->owner) || total_bytes > VGPU_MAX_SIZE_BYTES)
        return 0;
    return min_u64(limits_needed(total_bytes, request->owner), most_bytes);
}

/* The size goes first, so that a reader never takes an old size for a new request. */
static void ask(struct wait *wait, uint64_t wanted_bytes)
{
    wait->wanted_bytes = wanted_bytes;
    wait->asked_at_ns = sys_now_ns();
    if (!wait->share->tick)
        return;
    __atomic_store_n(&wait->share->tick->wanted_bytes, wanted_bytes, __ATOMIC_SEQ_CST);
    __atomic_store_n(&wait->share->tick->asked_at_ns, wait->asked_at_ns, __ATOMIC_SEQ_CST);
    vgpu_ledger_ring(&process.tenants[wait->request->depth]);
}

/* An answer from the future was given before the clock was set back. */
static bool is_answered(const struct wait *wait)
{
    uint64_t answered_at_ns = __atomic_load_n(&wait->share->entry->answered_at_ns, __ATOMIC_SEQ_CST);
    return wait->asked_at_ns && wait->asked_at_ns <= answered_at_ns && answered_at_ns <= sys_now_ns();
}

static enum shortage check_deadline(struct wait *wait, uint64_t now_ns, uint64_t deadline_ns, enum shortage shortage)
{
    uint64_t *timed_out_ns = &wait->share->timed_out_ns;
    if (*timed_out_ns && now_ns - *timed_out_ns < RETRY_WINDOW_NS)
        return shortage;
    if (now_ns < deadline_ns)
        return SHORTAGE_NONE;
    *timed_out_ns = now_ns;
    return shortage;
}

static uint64_t recall_deadline_ns(const struct wait *wait)
{
    uint64_t recall_ns = min_u64(__atomic_load_n(&wait->grant->recall_ns, __ATOMIC_RELAXED), LONGEST_RECALL_NS);
    return wait->started_ns + recall_ns + RECALL_MARGIN_NS + (wait->has_missed_agent ? VGPU_LOAN_NS : 0);
}

/* These two give SHORTAGE_NONE to go on waiting. */
static enum shortage check_as_borrower(struct wait *wait, uint64_t now_ns, bool is_denied)
{
    const struct loan_request *request = wait->request;
    if (slice_has_flag(&slices.list[request->depth], VGPU_GRANT_RECALLED))
        return SHORTAGE_RECALLED;
    if (!vgpu_grant_loans_hold(wait->grant, sys_now_ns()))
        return SHORTAGE_NO_AGENT;
    if (!wait->share->tick)
        return SHORTAGE_CANNOT_ASK;
    if (is_denied)
        return SHORTAGE_NOTHING_TO_LEND;
    /* What it has lent has to come back before it can borrow. */
    if (limits_lent(request->gpu, request->depth)) {
        wait->lent_until_ns = now_ns;
        return check_deadline(wait, now_ns, recall_deadline_ns(wait), SHORTAGE_NOT_RETURNED);
    }
    return check_deadline(wait, now_ns, wait->lent_until_ns + ANSWER_NS, SHORTAGE_NO_ANSWER);
}

static enum shortage check_as_lender(struct wait *wait, uint64_t now_ns)
{
    if (vgpu_grant_loans_hold(wait->grant, sys_now_ns())) {
        wait->agent_missed_ns = 0;
        return check_deadline(wait, now_ns, recall_deadline_ns(wait), SHORTAGE_NOT_RETURNED);
    }
    /* The agent may be restarting. Each of its absences is waited out once. */
    uint64_t absence = __atomic_load_n(&wait->grant->agent_seen_at_ns, __ATOMIC_RELAXED) + 1;
    wait->has_missed_agent = true;
    if (!wait->agent_missed_ns)
        wait->agent_missed_ns = now_ns;
    if (absence != wait->share->waited_absence && now_ns - wait->agent_missed_ns < VGPU_LOAN_NS)
        return SHORTAGE_NONE;
    wait->share->waited_absence = absence;
    return SHORTAGE_LENT_WITH_NO_AGENT;
}

static enum shortage keep_trying(struct wait *wait)
{
    const struct loan_request *request = wait->request;
    for (uint64_t poll_ns = FIRST_POLL_NS;; poll_ns = min_u64(poll_ns + poll_ns / 8, LONGEST_POLL_NS)) {
        /* The agent grants and then answers, so the answer is read before the attempt. */
        bool has_answer = is_answered(wait);
        if (request->try_again(request))
            return SHORTAGE_NONE;
        uint64_t wanted_bytes = limit_to_ask_for(request), now_ns = sys_clock_ns(SINCE_BOOT_CLOCK);
        if (!wanted_bytes)
            return SHORTAGE_AT_LIMIT;
        /* A sibling may have taken what was granted. Or it has freed so much that the guarantee covers the request,
         * which the agent must then meet. */
        uint64_t guaranteed_bytes = limits_guaranteed(request->gpu, request->depth);
        bool needs_loan = wanted_bytes > guaranteed_bytes;
        bool is_new = wanted_bytes > wait->wanted_bytes || (!needs_loan && wait->wanted_bytes > guaranteed_bytes);
        enum shortage shortage =
            needs_loan ? check_as_borrower(wait, now_ns, has_answer && !is_new) : check_as_lender(wait, now_ns);
        if (shortage)
            return shortage;
        if (is_new)
            ask(wait, wanted_bytes);
        sys_sleep_ns(poll_ns);
        if (poll_ns == LONGEST_POLL_NS)
            vgpu_ledger_reap(&process.tenants[request->depth], wait->share->column);
    }
}

enum shortage loans_wait(const struct loan_request *request)
{
    struct gpu *gpu = request->gpu;
    size_t depth = request->depth;
    bool has_loans = limits_lent(gpu, depth) || limits_ceiling(gpu, depth) > limits_guaranteed(gpu, depth);
    /* Lent memory may have come back since the caller's attempt. */
    if (!has_loans)
        return request->try_again(request) ? SHORTAGE_NONE : SHORTAGE_AT_LIMIT;
    /* The ledger has room for one request of each process and GPU. */
    mutex_lock(&gpu->loan_lock);
    uint64_t now_ns = sys_clock_ns(SINCE_BOOT_CLOCK);
    struct wait wait = {request, &gpu->shares[depth], slices.list[depth].grant, .started_ns = now_ns,
                        .lent_until_ns = now_ns};
    enum shortage shortage = keep_trying(&wait);
    if (wait.share->tick)
        __atomic_store_n(&wait.share->tick->wanted_bytes, 0, __ATOMIC_SEQ_CST);
    mutex_unlock(&gpu->loan_lock);
    return shortage;
}
