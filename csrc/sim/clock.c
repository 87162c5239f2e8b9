/* The clock: how long a launch takes on a machine that has one. docs/simulator.md describes the model.
 *
 * Each process times its own launches. At every step it moves them on at the speed that they had, and takes
 * their new speed from what the others have published (running.c). Nobody waits for another process, so one
 * that is stopped or killed holds nothing up.
 */
#include "driver.h"
#include "engine.h"

#define WORKGROUP_NS 100000.0 /* on a CU that it has to itself */
#define STEP_NS 1000000ULL
#define LATE_NS 10000000ULL /* how long after its expected end the others still count a launch */
#define WAVE_ITEMS 64
#define FIRST_GFX_WITH_MES 110000

static pthread_mutex_t lock; /* guards every queue's `launch` */

void clock_reset(void)
{
    pthread_mutex_init(&lock, NULL);
}

static double lesser(double a, double b)
{
    return a < b ? a : b;
}

static const struct gpu *gpu_of(const struct queue *queue)
{
    return &this_machine()->gpus[queue->gpu];
}

static u32 xcd_count(const struct gpu *gpu)
{
    return gpu->xcds ? gpu->xcds : 1;
}

/* With MES the driver takes only that queue off the GPU to change it. Without, it takes them all. */
static struct stalls *stalls_of(struct queue *queue)
{
    bool has_mes = gpu_of(queue)->gfx_version >= FIRST_GFX_WITH_MES;
    return has_mes ? &queue->launch.own_stalls : &this_machine()->books->gpus[queue->gpu].stalls;
}

/* Marks in `used` the CUs of one XCD that the mask names, or all of them if it names none. Returns how many. */
static u32 add_xcd(const struct gpu *gpu, u32 xcd, const u32 *mask, u32 *used)
{
    u32 cus = (u32)smaller(gpu->cus, MAX_CUS), count = 0;
    bool is_masked = false;
    for (u32 cu = xcd; cu < cus; cu += xcd_count(gpu)) {
        is_masked |= has_cu(mask, cu);
    }
    for (u32 cu = xcd; cu < cus; cu += xcd_count(gpu)) {
        if (!is_masked || has_cu(mask, cu)) {
            used[cu / 32] |= 1U << cu % 32;
            count++;
        }
    }
    return count;
}

/* How many CUs' worth of one XCD a launch gets, if it could keep `own` of each of its CUs busy. */
static double share_of_xcd(const struct gpu *gpu, u32 xcd, const u32 *used, double own, const float *others)
{
    double cus = 0;
    for (u32 cu = xcd; cu < smaller(gpu->cus, MAX_CUS); cu += xcd_count(gpu)) {
        cus += has_cu(used, cu) ? own / (own + others[cu] > 1 ? own + others[cu] : 1) : 0;
    }
    return cus;
}

/* Sets the launch's speed, and fills in what the other launches need to know of it. */
static void take_speed(struct queue *queue, struct running *shown)
{
    struct launch *launch = &queue->launch;
    const struct gpu *gpu = gpu_of(queue);
    float others[MAX_CUS] = {0};
    running_add_demand(this_machine(), queue->gpu, launch->running, launch->at_ns, others);

    u64 groups_per_xcd = (launch->workgroups + xcd_count(gpu) - 1) / xcd_count(gpu);
    double poorest_cus = (double)groups_per_xcd;
    u32 cu_count = 0;
    for (u32 xcd = 0; xcd < smaller(smaller(xcd_count(gpu), gpu->cus), launch->workgroups); xcd++) {
        u32 count = add_xcd(gpu, xcd, launch->mask, shown->cus);
        double cus = share_of_xcd(gpu, xcd, shown->cus, lesser(1, (double)groups_per_xcd / count), others);
        poorest_cus = lesser(poorest_cus, cus);
        cu_count += count;
        if (xcd == 0) {
            /* The driver counts the waves on the first XCD, and takes the others to have as many. */
            double waves = lesser((double)groups_per_xcd * launch->waves_per_group, cus * WAVES_PER_CU);
            shown->waves = (u32)(waves + 0.5) * xcd_count(gpu);
        }
    }
    shown->demand = (float)lesser(1, (double)launch->workgroups / cu_count);
    launch->speed = poorest_cus / (double)groups_per_xcd * (double)launch->workgroups;
}

static void withdraw(struct launch *launch)
{
    running_withdraw(launch->running);
    launch->running = NULL;
    launch->speed = 0;
}

/* Moves the launch on to `now`, or to its end if that came first. */
static void advance(struct queue *queue, u64 now)
{
    struct launch *launch = &queue->launch;
    u64 stalled_ns = LOAD(&stalls_of(queue)->total_ns);
    launch->stall_left_ns += stalled_ns - smaller(stalled_ns, launch->seen_stalls_ns);
    launch->seen_stalls_ns = stalled_ns;
    u64 waited_ns = smaller(launch->stall_left_ns, now - launch->at_ns);
    launch->stall_left_ns -= waited_ns;
    launch->at_ns += waited_ns;

    double done_cu_ns = lesser(launch->left_cu_ns, launch->speed * (double)(now - launch->at_ns));
    launch->left_cu_ns -= done_cu_ns;
    launch->at_ns = launch->left_cu_ns > 0 ? now : smaller(now, launch->at_ns + (u64)(done_cu_ns / launch->speed));
    if (done_cu_ns > 0) {
        FETCH_ADD(&LOAD(&queue->work)->cu_ns, (u64)(done_cu_ns + 0.5));
        this_machine()->books->gpus[queue->gpu].last_packet_ns = now;
    }
}

static void plan_next_step(struct queue *queue)
{
    struct launch *launch = &queue->launch;
    u64 left_ns = 0;
    if (launch->left_cu_ns <= 0 || launch->is_paused) {
        withdraw(launch);
    } else {
        struct running shown = {.owner = joined_process()->owner};
        take_speed(queue, &shown);
        left_ns = launch->stall_left_ns + 1 + (u64)lesser(launch->left_cu_ns / launch->speed, 1e18);
        shown.until_ns = launch->at_ns + left_ns + LATE_NS;
        launch->running = running_publish(this_machine(), queue->gpu, launch->running, &shown);
    }
    STORE(&launch->due_ns, launch->at_ns + smaller(left_ns, STEP_NS));
}

/* Starts the launch in the packet at the read pointer, and returns when it began. */
u64 clock_start(struct queue *queue, u64 workgroups, u64 group_items)
{
    struct launch *launch = &queue->launch;
    pthread_mutex_lock(&lock);
    /* One that was already waiting starts when the last one ended, however late this thread woke. */
    if (LOAD(queue->read_pointer) >= launch->waiting_until) {
        const struct stalls *stalls = stalls_of(queue);
        u64 stalled_until_ns = LOAD(&stalls->until_ns);
        launch->at_ns = now_ns();
        launch->stall_left_ns = stalled_until_ns - smaller(stalled_until_ns, launch->at_ns);
        launch->seen_stalls_ns = LOAD(&stalls->total_ns);
        launch->waiting_until = LOAD(queue->write_pointer);
    }
    u64 start_ns = launch->at_ns;
    launch->workgroups = workgroups;
    launch->waves_per_group = (u32)smaller((group_items + WAVE_ITEMS - 1) / WAVE_ITEMS, WAVES_PER_CU);
    launch->left_cu_ns = (double)workgroups * WORKGROUP_NS;
    plan_next_step(queue);
    pthread_mutex_unlock(&lock);
    return start_ns;
}

/* Returns when the launch ended, or 0 while it runs. */
u64 clock_step(struct queue *queue)
{
    struct launch *launch = &queue->launch;
    u64 write_pointer = LOAD(queue->write_pointer);
    pthread_mutex_lock(&lock);
    u64 now = now_ns();
    if (launch->left_cu_ns > 0 && now >= launch->due_ns) {
        advance(queue, now);
        plan_next_step(queue);
        launch->waiting_until = launch->left_cu_ns > 0 ? write_pointer : launch->waiting_until;
    }
    u64 end_ns = launch->left_cu_ns > 0 ? 0 : launch->at_ns;
    STORE(&launch->due_ns, end_ns ? 0 : launch->due_ns);
    pthread_mutex_unlock(&lock);
    return end_ns;
}

/* The queue waits for something else, so its next launch cannot follow straight on from the last. */
void clock_note_wait(struct queue *queue)
{
    pthread_mutex_lock(&lock);
    queue->launch.waiting_until = 0;
    pthread_mutex_unlock(&lock);
}

/* From now on the queue has this mask, or with NULL the one it had, and counts its work in `work`. */
void clock_change(struct queue *queue, const u32 *mask, struct work *work, bool is_paused)
{
    struct launch *launch = &queue->launch;
    pthread_mutex_lock(&lock);
    bool was_running = launch->left_cu_ns > 0;
    if (was_running) {
        advance(queue, now_ns());
    }
    if (mask) {
        memcpy(launch->mask, mask, sizeof launch->mask);
    }
    STORE(&queue->work, work);
    launch->is_paused = is_paused;
    launch->waiting_until = 0;
    if (was_running) {
        plan_next_step(queue);
    }
    pthread_mutex_unlock(&lock);
}

/* Stalls what a change of this queue stalls, after any stall that is under way. Returns when that ends. */
u64 clock_stall(struct queue *queue)
{
    const struct machine *machine = this_machine();
    struct stalls *stalls = stalls_of(queue);
    u64 now = now_ns(), until_ns = LOAD(&stalls->until_ns), end_ns;
    do {
        end_ns = (until_ns > now ? until_ns : now) + machine->stall_ns;
    } while (!SWAP_IF(&stalls->until_ns, &until_ns, end_ns));
    FETCH_ADD(&stalls->total_ns, machine->stall_ns);
    return end_ns;
}
