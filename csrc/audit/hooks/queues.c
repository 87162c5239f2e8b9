#include "queues.h"

#include "grant/process.h"
#include "hooks.h"
#include "hsa.h"
#include "loader/patch.h"
#include "log.h"

/* ROCr 7 crashes whenever the driver fails to create a queue: it releases scratch memory that it never had. There a
 * queue that could not be masked is refused one level up, as hsa_queue_create returns. */
static bool refuses_in_rocr;

static struct record_key key_of(const struct driver_call *call, uint32_t queue_id)
{
    return (struct record_key){queue_id, call->fd, RECORD_QUEUE};
}

static struct record_key unmasked_key_of(const struct driver_call *call, uint32_t queue_id)
{
    return (struct record_key){queue_id, call->fd, RECORD_UNMASKED_QUEUE};
}

static uint32_t priority_for(uint32_t requested)
{
    if (process.priority == VGPU_PRIORITY_UNCHANGED)
        return requested;
    return process.priority == VGPU_PRIORITY_HIGH ? KFD_HIGHEST_PRIORITY : KFD_LOWEST_PRIORITY;
}

static int send_mask(const struct driver_call *call, const struct gpu *gpu, uint32_t queue_id,
                     const struct vgpu_mask *cus)
{
    struct kfd_set_cu_mask arguments = {queue_id, (gpu->node.geometry.cu_count + 31) / 32 * 32, cus->words};
    int result, attempts = 100;
    do
        result = driver_send(call, KFD_SET_CU_MASK_REQUEST, &arguments);
    while (result < 0 && --attempts &&
           (library_errno(call->site->library) == ERR_INTR || library_errno(call->site->library) == ERR_AGAIN));
    return result;
}

/* A new queue has every CU, but no work can reach it before we return. */
int queues_create(const struct driver_call *call)
{
    struct kfd_create_queue *queue = call->arguments;
    const struct gpu *gpu = process_gpu(queue->gpu_id);
    if (!gpu)
        return driver_refuse(call, ERR_PERM);
    if (queue->type != KFD_QUEUE_PM4 && queue->type != KFD_QUEUE_AQL)
        return driver_forward(call);

    queue->priority = priority_for(queue->priority);
    int result = driver_forward(call);
    if (result < 0)
        return result;
    struct record record = {.key = key_of(call, queue->queue_id), .charge.gpu_index = (uint8_t)(gpu - process.gpus)};
    struct record replaced;
    if (records_put(&record, &replaced) && (!gpu->is_masked || send_mask(call, gpu, queue->queue_id, &gpu->cus) == 0))
        return result;

    log_line(LOG_ERROR, "refusing a queue on GPU %lu: the driver did not take its CU mask%s%s",
             gpu->machine_index,
             library_errno(call->site->library) == ERR_BUSY ? " (under a debugger, use a slice with all CUs)" : "",
             refuses_in_rocr ? "; a call that is under way may still use every CU" : "");
    if (refuses_in_rocr) {
        __atomic_fetch_add(&process.unmasked_queue_count, 1, __ATOMIC_RELAXED);
        records_put(&(struct record){.key = unmasked_key_of(call, queue->queue_id)}, &replaced);
        return result;
    }
    records_take(record.key, &record);
    driver_send(call, KFD_DESTROY_QUEUE_REQUEST, &(struct kfd_destroy_queue){.queue_id = queue->queue_id});
    return driver_refuse(call, ERR_PERM);
}

int queues_update(const struct driver_call *call)
{
    struct kfd_update_queue *update = call->arguments;
    struct record record;
    if (records_get(key_of(call, update->queue_id), &record))
        update->priority = priority_for(update->priority);
    return driver_forward(call);
}

/* The program sees a smaller card, so its bit k means the slice's k-th CU. */
int queues_set_mask(const struct driver_call *call)
{
    const struct kfd_set_cu_mask *request = call->arguments;
    struct record record;
    if (!records_get(key_of(call, request->queue_id), &record) || !request->words || !request->bit_count ||
        request->bit_count % 32)
        return driver_refuse(call, ERR_INVAL);
    const struct gpu *gpu = &process.gpus[record.charge.gpu_index];
    if (!gpu->is_masked)
        return driver_forward(call);

    struct vgpu_mask relative = {0};
    __builtin_memcpy(relative.words, request->words, min_u64(request->bit_count, VGPU_MASK_BITS) / 8);
    struct vgpu_mask cus = vgpu_mask_translate(&relative, &gpu->cus);
    vgpu_mask_confine(&cus, &gpu->cus, &gpu->node.geometry);
    return send_mask(call, gpu, request->queue_id, &cus);
}

/* The id may be given out again at once, so the records go first. */
int queues_destroy(const struct driver_call *call)
{
    uint32_t queue_id = ((struct kfd_destroy_queue *)call->arguments)->queue_id;
    struct record record, unmasked, replaced;
    bool is_known = records_take(key_of(call, queue_id), &record);
    bool is_unmasked = records_take(unmasked_key_of(call, queue_id), &unmasked);
    int result = driver_forward(call);
    if (is_known && result < 0)
        records_put(&record, &replaced);
    if (is_unmasked && result >= 0)
        __atomic_fetch_sub(&process.unmasked_queue_count, 1, __ATOMIC_RELAXED);
    return result;
}

typedef void (*error_callback)(int status, void *queue, word data);

/* ROCr's own queues cannot be taken back. While one of them is unmasked, the program gets no queue at all. */
__attribute__((used)) int vgpu_create_in_rocr(word agent, word size, word type, error_callback callback, word data,
                                              SITE_AFTER_5, word private_bytes, word group_bytes, void **queue)
{
    int (*create)(word, word, word, error_callback, word, word, word, void **) = site->real;
    int status = create(agent, size, type, callback, data, private_bytes, group_bytes, queue);
    if (status != HSA_SUCCESS || !__atomic_load_n(&process.unmasked_queue_count, __ATOMIC_RELAXED))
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
