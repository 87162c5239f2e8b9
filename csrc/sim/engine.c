/* One pool of threads for all queues of a process.
 *
 * A doorbell is a plain store, which nothing can trap cheaply. So one worker at a time watches the
 * write pointers, and the others sleep until there is a long copy to overlap with. The watcher sleeps
 * too, for a growing share of the time since the last packet; a program that waits wakes it.
 * With a clock it also wakes for each step of a launch.
 */
#include "engine.h"

#include "driver.h"

#include <sched.h>

#define MAX_WORKERS 24
#define PACKETS_PER_TURN 64
#define IDLE_SHARE 8
#define SHORTEST_SLEEP_NS 20000ULL
#define SHORTEST_CLOCKED_SLEEP_NS 1000000ULL
#define LONGEST_SLEEP_NS 100000000ULL

static struct engine engine;
static pthread_cond_t watcher_woken, spare_woken, turn_ended;
static u32 workers;
static u32 next_queue;
static bool has_watcher;
static u64 last_activity_ns;

struct engine *engine_reset(void)
{
    memset(engine.queues, 0, engine.queue_extent * sizeof(struct queue));
    engine.queue_extent = workers = next_queue = 0;
    has_watcher = false;
    pthread_mutex_init(&engine.lock, NULL);
    init_monotonic_condition(&watcher_woken);
    init_monotonic_condition(&spare_woken);
    init_monotonic_condition(&turn_ended);
    return &engine;
}

static bool has_work(const struct queue *queue)
{
    if (!queue->exists || !queue->enabled || queue->busy) {
        return false;
    }
    u64 due_ns = LOAD(&queue->launch.due_ns);
    return due_ns ? due_ns <= now_ns() : LOAD(queue->read_pointer) != LOAD(queue->write_pointer);
}

/* Runs without the lock. */
static bool take_turn(struct queue *queue)
{
    u32 packets = 0;
    while (packets < PACKETS_PER_TURN &&
           (has_launch(queue) || LOAD(queue->read_pointer) < LOAD(queue->write_pointer)) &&
           (queue->type == QUEUE_AQL ? aql_step(queue) : sdma_step(queue))) {
        packets++;
    }
    return packets > 0;
}

static bool serve_all_queues(void)
{
    bool progressed = false;
    u32 first = next_queue++;
    for (u32 i = 0; i < engine.queue_extent; i++) {
        struct queue *queue = &engine.queues[(first + i) % engine.queue_extent];
        if (!has_work(queue)) {
            continue;
        }
        queue->busy = true;
        pthread_mutex_unlock(&engine.lock);
        bool advanced = take_turn(queue);
        pthread_mutex_lock(&engine.lock);
        queue->busy = false;
        pthread_cond_broadcast(&turn_ended);
        if (advanced) {
            progressed = true;
            last_activity_ns = now_ns();
            this_machine()->books->gpus[queue->gpu].last_packet_ns = last_activity_ns;
        }
    }
    return progressed;
}

static u64 next_look_ns(void)
{
    u64 now = now_ns();
    u64 shortest_ns = this_machine()->has_clock ? SHORTEST_CLOCKED_SLEEP_NS : SHORTEST_SLEEP_NS;
    u64 next_ns = now + smaller(shortest_ns + (now - last_activity_ns) / IDLE_SHARE, LONGEST_SLEEP_NS);
    for (u32 id = 0; id < engine.queue_extent; id++) {
        const struct queue *queue = &engine.queues[id];
        u64 due_ns = queue->enabled && !queue->busy ? LOAD(&queue->launch.due_ns) : 0;
        next_ns = due_ns ? smaller(next_ns, due_ns) : next_ns;
    }
    return next_ns;
}

static void rest(void)
{
    if (has_watcher) {
        if (this_machine()->has_clock) {
            pthread_cond_signal(&watcher_woken); /* it may not know of a launch that this worker began */
        }
        pthread_cond_wait(&spare_woken, &engine.lock);
        return;
    }
    struct timespec deadline = timespec_of(next_look_ns());
    has_watcher = true;
    pthread_cond_timedwait(&watcher_woken, &engine.lock, &deadline);
    has_watcher = false;
}

static void *work(void *unused)
{
    pthread_mutex_lock(&engine.lock);
    for (;;) {
        if (!serve_all_queues()) {
            rest();
        }
    }
    return unused;
}

static u32 worker_limit(void)
{
    cpu_set_t allowed;
    /* This fails only on a machine with more CPUs than the set holds. */
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? (u32)smaller((u64)CPU_COUNT(&allowed), MAX_WORKERS)
                                                               : MAX_WORKERS;
}

/* Grows the pool for a new queue, with the lock held. Returns whether there is a worker at all. */
bool engine_add_worker(void)
{
    last_activity_ns = now_ns();
    pthread_cond_signal(&watcher_woken);
    if (workers < worker_limit() && workers < engine.queue_extent && start_thread(work, "vgpu-sim-engine")) {
        workers++;
    }
    return workers > 0;
}

/* Waits, with the lock held, until no worker has the queue. */
void engine_wait_for(const struct queue *queue)
{
    while (queue->busy) {
        pthread_cond_wait(&turn_ended, &engine.lock);
    }
}

/* Only if there is work: a program that waits many times a second should not pay for a second thread's wake-ups. */
void engine_wake(void)
{
    bool is_needed = false;
    pthread_mutex_lock(&engine.lock);
    for (u32 id = 0; id < engine.queue_extent && !is_needed; id++) {
        is_needed = has_work(&engine.queues[id]);
    }
    pthread_mutex_unlock(&engine.lock);
    if (is_needed) {
        pthread_cond_signal(&watcher_woken);
    }
}

/* The calling worker will be away for a while, so another must watch the remaining queues. */
void engine_expect_long_work(void)
{
    pthread_mutex_lock(&engine.lock);
    if (!has_watcher) {
        pthread_cond_signal(&spare_woken);
    }
    pthread_mutex_unlock(&engine.lock);
}
