#include "follow.h"

#include "grant/allowance.h"
#include "grant/slices.h"
#include "hooks/cu_count.h"
#include "log.h"
#include "notes.h"

enum { READ_ATTEMPTS = 8, SEND_ATTEMPTS = 100 };
#define RETRY_NS (100 * MILLISECOND_NS)

static int send(const struct site *site, const struct queue *queue, unsigned long request, void *arguments)
{
    const struct driver_call call = {site, queue->fd, request, arguments};
    int result, attempts = SEND_ATTEMPTS;
    do
        result = driver_forward(&call);
    while (result < 0 && --attempts &&
           (library_errno(site->library) == ERR_INTR || library_errno(site->library) == ERR_AGAIN));
    return result;
}

bool follow_fits_cooperative_grids(const struct gpu *gpu)
{
    return cu_count_fillable(gpu, &gpu->compute.allowance.own_cus) >= cu_count_fillable(gpu, &gpu->cus);
}

/* A cooperative grid waits for ever unless all of it runs at once, so its queue keeps the CUs that it has. */
static bool keeps_its_cus(const struct queue *queue)
{
    return queue->is_cooperative && !follow_fits_cooperative_grids(queue->gpu);
}

bool follow_should_pause(const struct queue *queue)
{
    return vgpu_mask_is_empty(&queue->gpu->compute.allowance.cus) && !queue->is_cooperative;
}

/* The second byte picks an XCC. */
uint32_t follow_percentage(const struct queue *queue, bool is_paused)
{
    return is_paused ? queue->asked_percentage & ~UINT32_C(0xff) : queue->asked_percentage;
}

uint32_t follow_priority(const struct queue *queue)
{
    uint32_t priority = queue->gpu->compute.allowance.priority;
    if (priority == VGPU_PRIORITY_UNCHANGED)
        return queue->asked_priority;
    return priority == VGPU_PRIORITY_HIGH ? KFD_HIGHEST_PRIORITY : KFD_LOWEST_PRIORITY;
}

static struct vgpu_mask cus_for(const struct queue *queue)
{
    const struct allowance *allowance = &queue->gpu->compute.allowance;
    const struct vgpu_geometry *geometry = &queue->gpu->node.geometry;
    if (keeps_its_cus(queue) || follow_should_pause(queue))
        return queue->cus;
    if (!queue->has_own_mask)
        return queue->is_cooperative ? allowance->own_cus : allowance->cus;
    /* The program sees a smaller card, so its bit k means the slice's k-th CU. Best effort has only borrowed ones. */
    const struct vgpu_mask *within = vgpu_mask_is_empty(&allowance->own_cus) ? &allowance->cus : &allowance->own_cus;
    struct vgpu_mask cus = vgpu_mask_translate(&queue->own_mask, within);
    if (vgpu_mask_count(within) < geometry->cu_count)
        vgpu_mask_confine(&cus, within, geometry);
    return cus;
}

int follow_with_mask(const struct site *site, struct queue *queue)
{
    struct vgpu_mask cus = cus_for(queue);
    /* On Instinct cards the driver stops every tenant's queues for this call, even if the mask is the same. */
    if (vgpu_mask_equal(&cus, &queue->cus))
        return 0;
    struct kfd_set_cu_mask arguments = {queue->id, (queue->gpu->node.geometry.cu_count + 31) / 32 * 32, cus.words};
    int result = send(site, queue, KFD_SET_CU_MASK_REQUEST, &arguments);
    if (result >= 0)
        queue->cus = cus;
    return result;
}

/* The mask goes first, so that a queue never resumes on CUs that have gone to others. */
static bool bring_up_to_date(const struct site *site, struct queue *queue)
{
    bool has_mask = follow_with_mask(site, queue) >= 0;
    bool is_paused = follow_should_pause(queue) || (queue->is_paused && !has_mask);
    struct kfd_update_queue update = {queue->ring_address, queue->id, queue->ring_bytes,
                                      follow_percentage(queue, is_paused), follow_priority(queue)};
    if (is_paused == queue->is_paused && update.priority == queue->priority)
        return has_mask;
    if (send(site, queue, KFD_UPDATE_QUEUE_REQUEST, &update) < 0)
        return false;
    queue->is_paused = is_paused;
    queue->priority = update.priority;
    return has_mask;
}

void follow_note_cus(struct gpu *gpu)
{
    struct vgpu_mask cus = gpu->compute.allowance.cus;
    for (const struct queue *queue = process.queues; queue < process.queues + process.queue_count; queue++)
        if (queue->gpu == gpu && !queue->is_paused)
            cus = vgpu_mask_union(&cus, &queue->cus);
    if (gpu->compute.has_unmaskable_queue)
        cus = vgpu_mask_first(gpu->node.geometry.cu_count);
    notes_set_cus(gpu, &cus);
}

void follow_let_go(struct gpu *gpu)
{
    gpu->compute.allowance = (struct allowance){0};
    follow_note_cus(gpu);
}

/* Whoever takes CUs away writes the grant and then reads the ledger. We note the CUs and then read the grant again. So
 * either they see our note, or we see their change. */
static void take_allowance(struct gpu *gpu, uint64_t loans_at_ns)
{
    for (int attempt = 0; attempt < READ_ATTEMPTS; attempt++) {
        struct allowance allowance;
        if (!allowance_read(gpu, loans_at_ns, &allowance)) {
            sys_call(NR_SCHED_YIELD, 0, 0, 0, 0);
            continue;
        }
        /* Only a tick could end a pause. */
        if (vgpu_mask_is_empty(&allowance.cus) && !process_can_tick())
            return;
        struct vgpu_mask cus = vgpu_mask_union(&gpu->compute.noted_cus, &allowance.cus);
        notes_set_cus(gpu, &cus);
        if (allowance_signature(gpu, loans_at_ns) == allowance.signature) {
            gpu->compute.allowance = allowance;
            return;
        }
    }
}

static void warn_once(bool *has_warned, const struct gpu *gpu, const char *text)
{
    if (!*has_warned)
        log_line(LOG_WARNING, "GPU %lu: %s", gpu->machine_index, text);
    *has_warned = true;
}

void follow_grants(const struct site *site, struct gpu *gpu, uint64_t now_ns)
{
    struct gpu_compute *compute = &gpu->compute;
    uint64_t loans_at_ns = process.may_borrow_cus ? now_ns : 0;
    if (allowance_signature(gpu, loans_at_ns) != compute->allowance.signature)
        take_allowance(gpu, loans_at_ns);
    else if (!compute->failed_at_ns || now_ns - compute->failed_at_ns < RETRY_NS)
        return;

    compute->failed_at_ns = 0;
    for (struct queue *queue = process.queues; queue < process.queues + process.queue_count; queue++) {
        if (queue->gpu != gpu)
            continue;
        if (!bring_up_to_date(site, queue))
            compute->failed_at_ns = now_ns;
        if (keeps_its_cus(queue))
            warn_once(&compute->has_warned_of_cooperation, gpu,
                      "the slice has shrunk, but this process keeps its former CUs for cooperative launches, which "
                      "would hang on fewer (restart it to free them)");
    }
    if (compute->failed_at_ns)
        warn_once(&compute->has_warned_of_failure, gpu,
                  "the driver did not take a change to a queue, which keeps its CUs until it does (is a debugger "
                  "attached?)");
    follow_note_cus(gpu);
}
