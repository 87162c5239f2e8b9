#include "queues.h"

#include "compute/follow.h"
#include "cu_count.h"
#include "hooks.h"
#include "hsa.h"
#include "loader/patch.h"
#include "log.h"

/* ROCr 7 crashes whenever the driver fails to create a queue: it releases scratch memory that it never had. There a
 * queue that could not be masked is refused one level up, as hsa_queue_create returns. */
static bool refuses_in_rocr;

/* Ids are unique only for one descriptor. NULL for a copy queue. */
static struct queue *find(const struct driver_call *call, uint32_t queue_id)
{
    for (struct queue *queue = process.queues; queue < process.queues + process.queue_count; queue++)
        if (queue->id == queue_id && queue->fd == call->fd)
            return queue;
    return NULL;
}

static void forget(struct queue *queue)
{
    struct gpu *gpu = queue->gpu;
    __atomic_fetch_sub(&process.refused_queue_count, queue->is_refused, __ATOMIC_RELAXED);
    *queue = process.queues[--process.queue_count];
    follow_note_cus(gpu);
}

static void refuse_in_rocr(struct queue *queue)
{
    __atomic_fetch_add(&process.refused_queue_count, !queue->is_refused, __ATOMIC_RELAXED);
    queue->is_refused = true;
}

static int refuse_unmasked(const struct driver_call *call, struct queue *queue)
{
    log_line(LOG_ERROR, "refusing a queue on GPU %lu: the driver did not take its CU mask%s%s",
             queue->gpu->machine_index,
             library_errno(call->site->library) == ERR_BUSY ? " (under a debugger, use a slice with all CUs)" : "",
             refuses_in_rocr ? "; a call that is under way may still use every CU" : "");
    if (refuses_in_rocr) {
        refuse_in_rocr(queue);
        follow_note_cus(queue->gpu);
        return 0;
    }
    driver_send(call, KFD_DESTROY_QUEUE_REQUEST, &(struct kfd_destroy_queue){.queue_id = queue->id});
    forget(queue);
    return driver_refuse(call, ERR_PERM);
}

/* A new queue has every CU, but no work can reach it before we return. */
static int create_compute_queue(const struct driver_call *call, struct gpu *gpu)
{
    struct kfd_create_queue *request = call->arguments;
    follow_grants(call->site, gpu, sys_now_ns());
    /* Other kinds of queue count in words of their ring, not in packets. */
    bool is_readable = request->type == KFD_QUEUE_AQL && request->write_index && request->read_index;
    struct queue made = {.gpu = gpu,
                         .fd = call->fd,
                         .ring_address = request->ring_address,
                         .ring_bytes = request->ring_bytes,
                         .asked_percentage = request->percentage,
                         .asked_priority = request->priority,
                         .cus = vgpu_mask_first(gpu->node.geometry.cu_count),
                         .write_index = is_readable ? request->write_index : NULL,
                         .read_index = is_readable ? request->read_index : NULL};
    made.is_paused = follow_should_pause(&made);
    if (made.is_paused && !process_can_tick()) {
        log_line(LOG_ERROR,
                 "refusing a queue on GPU %lu: a best-effort slice runs on borrowed CUs, and only a program that uses "
                 "the ROCm runtime can borrow (ask for --cores)",
                 gpu->machine_index);
        return driver_refuse(call, ERR_PERM);
    }
    if (process.queue_count == MAX_QUEUES)
        return driver_refuse(call, ERR_NOMEM);
    request->percentage = follow_percentage(&made, made.is_paused);
    request->priority = made.priority = follow_priority(&made);
    int result = driver_forward(call);
    request->percentage = made.asked_percentage;
    request->priority = made.asked_priority;
    if (result < 0)
        return result;

    /* The driver may give out an id that we thought live, if its descriptor was closed and the number used again. */
    made.id = request->queue_id;
    struct queue *queue = find(call, made.id);
    if (queue)
        forget(queue);
    queue = &process.queues[process.queue_count++];
    *queue = made;
    return follow_with_mask(call->site, queue) < 0 ? refuse_unmasked(call, queue) : result;
}

static int create(const struct driver_call *call)
{
    const struct kfd_create_queue *request = call->arguments;
    struct gpu *gpu = process_gpu(request->gpu_id);
    if (!gpu)
        return driver_refuse(call, ERR_PERM);
    bool is_compute = request->type == KFD_QUEUE_PM4 || request->type == KFD_QUEUE_AQL;
    return is_compute ? create_compute_queue(call, gpu) : driver_forward(call);
}

/* ROCr pauses and resumes queues itself, and must not end a pause of ours. */
static int update(const struct driver_call *call)
{
    const struct kfd_update_queue *request = call->arguments;
    struct queue *queue = find(call, request->queue_id);
    if (!queue)
        return driver_forward(call);
    struct queue changed = *queue;
    changed.ring_address = request->ring_address;
    changed.ring_bytes = request->ring_bytes;
    changed.asked_percentage = request->percentage;
    changed.asked_priority = request->priority;
    changed.priority = follow_priority(&changed);
    struct kfd_update_queue sent = {changed.ring_address, changed.id, changed.ring_bytes,
                                    follow_percentage(&changed, changed.is_paused), changed.priority};
    int result = driver_send(call, KFD_UPDATE_QUEUE_REQUEST, &sent);
    if (result >= 0)
        *queue = changed;
    return result;
}

static int set_mask(const struct driver_call *call)
{
    const struct kfd_set_cu_mask *request = call->arguments;
    struct queue *queue = find(call, request->queue_id);
    if (!queue || !request->words || !request->bit_count || request->bit_count % 32)
        return driver_refuse(call, ERR_INVAL);
    struct queue changed = *queue;
    changed.own_mask = (struct vgpu_mask){0};
    __builtin_memcpy(changed.own_mask.words, request->words, min_u64(request->bit_count, VGPU_MASK_BITS) / 8);
    /* A mask of all the CUs that the program was told of means all, also after the slice has grown. */
    struct vgpu_mask told = vgpu_mask_first(cu_count_fillable(queue->gpu, &queue->gpu->cus));
    changed.has_own_mask = !vgpu_mask_contains(&changed.own_mask, &told);
    int result = follow_with_mask(call->site, &changed);
    if (result >= 0)
        *queue = changed;
    return result;
}

static int make_cooperative(const struct driver_call *call)
{
    const struct kfd_make_cooperative *request = call->arguments;
    struct queue *queue = find(call, request->queue_id);
    if (!queue)
        return driver_forward(call);
    if (request->resource_count && !follow_fits_cooperative_grids(queue->gpu)) {
        log_line(LOG_ERROR,
                 "refusing cooperative launches on GPU %lu: this process was told of %lu CUs, but its slice has fewer "
                 "of its own now, so a grid could hang (restart the program, or raise --cores)",
                 queue->gpu->machine_index, (uint64_t)cu_count_fillable(queue->gpu, &queue->gpu->cus));
        return driver_refuse(call, ERR_PERM);
    }
    int result = driver_forward(call);
    if (result < 0)
        return result;
    queue->is_cooperative = request->resource_count != 0;
    if (follow_with_mask(call->site, queue) < 0)
        queue->gpu->compute.failed_at_ns = sys_now_ns();
    return result;
}

static int destroy(const struct driver_call *call)
{
    struct queue *queue = find(call, ((struct kfd_destroy_queue *)call->arguments)->queue_id);
    int result = driver_forward(call);
    if (queue && result >= 0)
        forget(queue);
    else if (queue)
        queue->write_index = queue->read_index = NULL; /* ROCr frees them all the same */
    return result;
}

/* The tick takes the same lock, so it never reads the indices of a queue that has gone. */
int queues_call(const struct driver_call *call, unsigned number)
{
    mutex_lock(&process.queue_lock);
    int result = number == KFD_CREATE_QUEUE       ? create(call)
                 : number == KFD_UPDATE_QUEUE     ? update(call)
                 : number == KFD_SET_CU_MASK      ? set_mask(call)
                 : number == KFD_MAKE_COOPERATIVE ? make_cooperative(call)
                                                  : destroy(call);
    mutex_unlock(&process.queue_lock);
    return result;
}

bool queues_admit_unmaskable(const struct driver_call *call, struct gpu *gpu)
{
    mutex_lock(&process.queue_lock);
    follow_grants(call->site, gpu, sys_now_ns());
    bool has_all_cus = vgpu_mask_count(&gpu->compute.allowance.own_cus) == gpu->node.geometry.cu_count;
    gpu->compute.has_unmaskable_queue |= has_all_cus;
    mutex_unlock(&process.queue_lock);
    return has_all_cus;
}

typedef void (*error_callback)(int status, void *queue, word data);

/* ROCr's own queues cannot be taken back. While one of them is unmasked, the program gets no queue at all. */
__attribute__((used)) int vgpu_create_in_rocr(word agent, word size, word type, error_callback callback, word data,
                                              SITE_AFTER_5, word private_bytes, word group_bytes, void **queue)
{
    int (*create)(word, word, word, error_callback, word, word, word, void **) = site->real;
    int status = create(agent, size, type, callback, data, private_bytes, group_bytes, queue);
    if (status != HSA_SUCCESS || !__atomic_load_n(&process.refused_queue_count, __ATOMIC_RELAXED))
        return status;
    /* HIP 7 crashes if it gets no queue. It is told that the queue has failed instead, as after a fault on the GPU, and
     * then returns an error from every later call. */
    if (library_hip_at(callback)) {
        callback(HSA_INVALID_QUEUE, *queue, data);
        return status;
    }
    ((int (*)(void *))site->library->helpers[HSA_QUEUE_DESTROY])(*queue);
    *queue = NULL;
    return HSA_OUT_OF_RESOURCES;
}

/* hsa_queue_create has eight arguments. This puts the sixth, which the thunk moved to r11, before the last two. */
extern char vgpu_create_with_eight_arguments[] __attribute__((visibility("hidden")));
__asm__(".pushsection .text.vgpu_create_with_eight_arguments, \"ax\", @progbits\n"
        ".globl vgpu_create_with_eight_arguments\n"
        ".hidden vgpu_create_with_eight_arguments\n"
        "vgpu_create_with_eight_arguments:\n"
        "    .byte 0xf3, 0x0f, 0x1e, 0xfa\n" /* endbr64 */
        "    push 16(%rsp)\n"
        "    push 16(%rsp)\n"
        "    push %r11\n"
        "    call vgpu_create_in_rocr\n"
        "    add $24, %rsp\n"
        "    ret\n"
        ".popsection");

void hook_hsa_queues(struct library *library, struct image *image)
{
    /* That function is new in ROCr 7. */
    if (!image_find(image, "hsa_amd_memory_get_preferred_copy_engine", NULL) ||
        !(library->helpers[HSA_QUEUE_DESTROY] = image_function(image, "hsa_queue_destroy")))
        return;
    patch_exports(library, image, &(struct hook){"hsa_queue_create", vgpu_create_with_eight_arguments, 0}, 1);
    refuses_in_rocr = true;
}
