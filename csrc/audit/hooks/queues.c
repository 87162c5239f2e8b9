#include "queues.h"

#include "grant/process.h"
#include "log.h"

static struct record_key key_of(const struct driver_call *call, uint32_t queue_id)
{
    return (struct record_key){queue_id, call->fd, RECORD_QUEUE};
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

    log_line(LOG_ERROR, "refusing a queue on GPU %lu: the driver did not take its CU mask%s",
             (uint64_t)gpu->shares[0].grant_index,
             library_errno(call->site->library) == ERR_BUSY ? " (under a debugger, use a slice with all CUs)" : "");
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

/* The id may be given out again at once, so the record goes first. */
int queues_destroy(const struct driver_call *call)
{
    struct record record, replaced;
    bool is_known = records_take(key_of(call, ((struct kfd_destroy_queue *)call->arguments)->queue_id), &record);
    int result = driver_forward(call);
    if (is_known && result < 0)
        records_put(&record, &replaced);
    return result;
}
