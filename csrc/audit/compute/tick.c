#include "tick.h"

#include "follow.h"
#include "grant/slices.h"
#include "log.h"
#include "notes.h"
#include "ticks.h"

enum { FAST_MS = 10, SLOW_MS = 100 };
#define IDLE_AFTER_NS (500 * MILLISECOND_NS)
#define LONG_PAUSE_NS (3 * SECOND_NS)

static bool claim_records(struct gpu *gpu)
{
    bool has_all = true;
    for (size_t depth = 0; depth < slices.count; depth++) {
        struct share *share = &gpu->shares[depth];
        share->tick = vgpu_tick_claim(&process.tenants[depth], share->column);
        has_all &= share->tick != NULL;
    }
    return has_all;
}

bool tick_join(const struct library *library, struct vgpu_text *problem)
{
    struct environment environment = slices_environment(library);
    const char *interrupts = settings_get(&environment, "HSA_ENABLE_INTERRUPT");
    bool has_interrupts = !interrupts || !vgpu_equal(interrupts, "0"), is_best_effort = false;
    process.has_records = true;
    FOR_EACH_GRANTED_GPU(gpu) {
        process.has_records &= claim_records(gpu);
        is_best_effort |= gpu->is_best_effort;
    }
    bool will_tick = has_interrupts && process.has_records;
    /* Here and not at its first queue, since ROCm 7 crashes if it gets no queue. */
    if (is_best_effort && !will_tick) {
        vgpu_text_format(problem, "a best-effort slice runs on borrowed CUs, and this process cannot borrow (%s)",
                         has_interrupts ? "the ledger cannot grow: free 1 MiB in its file system, or raise ulimit -f"
                                        : "unset HSA_ENABLE_INTERRUPT, or ask for --cores");
        return false;
    }
    uint64_t now_ns = sys_now_ns();
    FOR_EACH_GRANTED_GPU(gpu) {
        follow_grants(NULL, gpu, now_ns);
        if (will_tick)
            notes_set_ticked(gpu, now_ns);
        notes_ring(gpu);
    }
    return true;
}

void tick_expect(void)
{
    uint64_t now_ns = sys_now_ns();
    FOR_EACH_GRANTED_GPU(gpu)
        notes_set_ticked(gpu, now_ns);
}

void tick_stop(int fd)
{
    mutex_lock(&process.queue_lock);
    /* The runtime is about to unmap the memory of any queue that the program did not destroy. */
    for (struct queue *queue = process.queues; queue < process.queues + process.queue_count; queue++)
        if (queue->fd == fd)
            queue->write_index = queue->read_index = NULL;
    if (!process_can_tick()) {
        process.may_borrow_cus = false;
        FOR_EACH_GRANTED_GPU(gpu)
            follow_let_go(gpu);
    }
    mutex_unlock(&process.queue_lock);
}

/* A queue has work if packets are waiting in it, or if some were taken since the last tick. */
static void sample_queues(void)
{
    for (struct queue *queue = process.queues; queue < process.queues + process.queue_count; queue++) {
        if (!queue->read_index)
            continue;
        uint64_t read_index = __atomic_load_n(queue->read_index, __ATOMIC_RELAXED);
        bool has_moved = read_index != queue->seen_read_index;
        bool is_waiting = __atomic_load_n(queue->write_index, __ATOMIC_RELAXED) > read_index;
        queue->seen_read_index = read_index;
        queue->gpu->compute.has_work |= has_moved || is_waiting;
        queue->gpu->compute.is_running |= has_moved || (is_waiting && !queue->is_paused);
    }
}

static void note_activity(struct gpu *gpu, uint64_t now_ns, uint64_t elapsed_ns)
{
    struct gpu_compute *compute = &gpu->compute;
    /* Work that is new may have come at any moment of a slow tick, so it counts for a fast one. */
    uint64_t busy_ns = compute->was_running ? elapsed_ns : min_u64(elapsed_ns, FAST_MS * MILLISECOND_NS);
    if (compute->has_work) {
        notes_add_activity(gpu, now_ns, compute->is_running ? busy_ns : 0);
        if (now_ns - compute->active_at_ns >= IDLE_AFTER_NS)
            notes_ring(gpu);
        compute->active_at_ns = now_ns;
    }
    compute->was_running = compute->is_running;
    compute->has_work = compute->is_running = false;
}

static bool has_agent(uint64_t now_ns)
{
    for (size_t depth = 0; depth < slices.count; depth++)
        if (vgpu_grant_loans_hold(slices.list[depth].grant, now_ns))
            return true;
    return false;
}

static void warn_of_long_pause(struct gpu *gpu, uint64_t now_ns)
{
    struct gpu_compute *compute = &gpu->compute;
    bool is_held_up = compute->active_at_ns == now_ns && vgpu_mask_is_empty(&compute->allowance.cus);
    if (!is_held_up || !compute->paused_at_ns)
        compute->paused_at_ns = is_held_up ? now_ns : 0;
    else if (now_ns - compute->paused_at_ns >= LONG_PAUSE_NS && !compute->has_warned_of_pause && !has_agent(now_ns)) {
        compute->has_warned_of_pause = true;
        log_line(LOG_WARNING,
                 "GPU %lu: work is paused, since a best-effort slice runs on borrowed CUs and no agent is lending any "
                 "(start vgpu agent)",
                 gpu->machine_index);
    }
}

static void announce_recall(void)
{
    const struct slice *recalled = NULL;
    for (const struct slice *slice = slices.list; slice < slices.list + slices.count; slice++)
        if (slice_has_flag(slice, VGPU_GRANT_RECALLED))
            recalled = slice;
    if (recalled && !process.has_announced_recall)
        log_line(LOG_ERROR,
                 "this process is being ended: slice '%q' borrowed GPU memory, and its owner needs it back (%s, "
                 "which is never taken back)",
                 recalled->grant->name, slices.is_login ? "keep within your guarantee" : "raise --memory");
    process.has_announced_recall = recalled != NULL;
}

/* For an owner who has no terminal, as in a notebook or under cron. At the first tick the warning may be out of date:
 * opening the GPU starts an idle timeout again. */
static void announce_end(uint64_t now_ns, bool is_first_tick)
{
    for (size_t depth = 0; depth < slices.count; depth++) {
        const struct vgpu_grant *grant = slices.list[depth].grant;
        uint64_t end_ns = __atomic_load_n(&grant->warned_end_ns, __ATOMIC_ACQUIRE);
        if (end_ns != process.warned_ends_ns[depth] && end_ns > now_ns && !is_first_tick)
            log_line(LOG_WARNING, "slice '%q' ends this process in %lu s%s", grant->name,
                     (end_ns - now_ns) / SECOND_NS + 1,
                     grant->is_idle_end ? " unless it uses the GPU" : ", at its time limit");
        process.warned_ends_ns[depth] = end_ns;
    }
}

static uint32_t interval_ms(uint64_t now_ns)
{
    for (size_t depth = 0; depth < slices.count; depth++)
        if (slice_has_flag(&slices.list[depth], VGPU_GRANT_ELASTIC))
            return FAST_MS;
    FOR_EACH_GRANTED_GPU(gpu)
        if (now_ns - gpu->compute.active_at_ns < IDLE_AFTER_NS)
            return FAST_MS;
    return SLOW_MS;
}

uint32_t tick_run(const struct site *site)
{
    mutex_lock(&process.queue_lock);
    uint64_t now_ns = sys_now_ns(), elapsed_ns = now_ns - process.ticked_at_ns;
    /* Before ROCm 6.3 the thread also serves callbacks, and may come here after each. */
    if (elapsed_ns >= FAST_MS * MILLISECOND_NS / 2) {
        /* Nothing before the first tick, or when the clock was set back. */
        bool is_known = process.ticked_at_ns && process.ticked_at_ns < now_ns;
        uint64_t elapsed_ms = is_known ? now_ns / MILLISECOND_NS - process.ticked_at_ns / MILLISECOND_NS : 0;
        process.ticked_at_ns = now_ns;
        process.has_ticked = process.may_borrow_cus = true;
        sample_queues();
        FOR_EACH_GRANTED_GPU(gpu) {
            notes_set_ticked(gpu, now_ns);
            notes_add_memory_use(gpu, elapsed_ms);
            note_activity(gpu, now_ns, elapsed_ns);
            follow_grants(site, gpu, now_ns);
            warn_of_long_pause(gpu, now_ns);
        }
        announce_recall();
        announce_end(now_ns, !is_known);
    }
    uint32_t wait_ms = interval_ms(now_ns);
    mutex_unlock(&process.queue_lock);
    return wait_ms;
}
