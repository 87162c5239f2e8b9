/* The driver boundary. Whichever API asked, all VRAM and every queue is got through these calls. */
#include "hooks.h"
#include "kernel.h"
#include "log.h"
#include "memory/buffers.h"
#include "queues.h"
#include "size.h"

static struct record_key kfd_handle(const struct driver_call *call, uint64_t handle)
{
    return (struct record_key){handle, call->fd, RECORD_KFD_HANDLE};
}

static struct record_key gem_handle(const struct driver_call *call, uint32_t handle)
{
    return (struct record_key){handle, call->fd, RECORD_GEM_HANDLE};
}

/* Charges first, so that two processes cannot both be promised the same room. The caller records the handle. */
static int allocate(const struct driver_call *call, struct gpu *gpu, uint64_t bytes, bool is_applications,
                    struct claim *claim)
{
    enum owner owner = is_applications || mark_for(MARK_ALLOCATING) ? OWNER_APPLICATION : OWNER_RUNTIME;
    if (!budget_claim(gpu, owner, whole_pages(bytes), claim))
        return driver_refuse(call, ERR_NOMEM);
    int result = driver_forward(call);
    if (result < 0)
        budget_refund(&claim->charge);
    else
        budget_confirm(claim);
    return result;
}

/* It carries some GPU's id too, even that of one outside the slice. */
static int pin_host_memory(const struct driver_call *call, uint64_t bytes)
{
    const struct kfd_allocate *request = call->arguments;
    int result = driver_forward(call);
    if (result >= 0) {
        struct charge charge = budget_note_host_memory(whole_pages(bytes));
        buffers_created(kfd_handle(call, request->handle), &charge);
    }
    return result;
}

static int allocate_by_kfd(const struct driver_call *call)
{
    const struct kfd_allocate *request = call->arguments;
    uint64_t bytes = request->flags & KFD_AQL_QUEUE_MEMORY ? request->bytes - request->bytes / 2 : request->bytes;
    if (!bytes || !(request->flags & (KFD_VRAM | KFD_GTT | KFD_USER_MEMORY)))
        return driver_forward(call);
    if (!(request->flags & KFD_VRAM))
        return pin_host_memory(call, bytes);
    struct gpu *gpu = process_gpu(request->gpu_id);
    if (!gpu)
        return driver_refuse(call, ERR_NOMEM);
    /* Memory with no address is a virtual-memory handle. Graph nodes make those at launch, outside any allocator. */
    struct claim claim;
    int result = allocate(call, gpu, bytes, !request->address, &claim);
    if (result >= 0)
        buffers_created(kfd_handle(call, request->handle), &claim.charge);
    return result;
}

static int close_handle(const struct driver_call *call, struct record_key handle)
{
    struct record record;
    bool is_charged = buffers_closing(handle, &record);
    int result = driver_forward(call);
    if (is_charged)
        buffers_closed(&record, result >= 0);
    buffers_settle();
    return result;
}

/* ROCr asks for two reasons: to answer the program, and to see whether it can spare 140 MiB as a scratch reserve. That
 * would come out of the slice for each process, and ROCr aborts or crashes if a sibling takes the room first. */
static int report_available(const struct driver_call *call)
{
    struct kfd_available_memory *available = call->arguments;
    int result = driver_forward(call);
    if (result < 0 || mark_for(MARK_ASKING_FREE))
        return result;
    const struct gpu *gpu = process_gpu(available->gpu_id);
    if (!gpu || budget_limit_bytes(gpu) != VGPU_UNLIMITED)
        available->bytes = 0;
    return result;
}

static void note_render_node(const struct kfd_acquire_vm *request)
{
    struct sys_stat status;
    if (sys_fstat(request->render_fd, &status) < 0)
        return;
    for (struct gpu *gpu = process.gpus; gpu < process.gpus + process.gpu_count; gpu++) {
        if (gpu->node.gpu_id == request->gpu_id) {
            gpu->render_device = status.device;
            __atomic_store_n(&gpu->render_inode, status.inode, __ATOMIC_RELEASE);
        }
    }
}

static int kfd_call(const struct driver_call *call, unsigned number)
{
    if (!process_join(call->site->library))
        return driver_refuse(call, ERR_PERM);
    switch (number) {
    case KFD_ALLOCATE:
        return allocate_by_kfd(call);
    case KFD_FREE:
        return close_handle(call, kfd_handle(call, *(uint64_t *)call->arguments));
    case KFD_AVAILABLE_MEMORY:
        return report_available(call);
    case KFD_CREATE_QUEUE:
        return queues_create(call);
    case KFD_UPDATE_QUEUE:
        return queues_update(call);
    case KFD_SET_CU_MASK:
        return queues_set_mask(call);
    case KFD_DESTROY_QUEUE:
        return queues_destroy(call);
    default:
        break;
    }
    int result = driver_forward(call);
    const struct kfd_export_dmabuf *export = call->arguments;
    const struct kfd_import_dmabuf *import = call->arguments;
    if (result >= 0 && number == KFD_ACQUIRE_VM)
        note_render_node(call->arguments);
    else if (result >= 0 && number == KFD_EXPORT_DMABUF)
        buffers_exported(kfd_handle(call, export->handle), export->dmabuf_fd);
    else if (result >= 0 && number == KFD_IMPORT_DMABUF)
        buffers_imported(kfd_handle(call, import->handle), import->dmabuf_fd);
    return result;
}

/* NULL unless the runtime has opened this render node. Other drivers give the same numbers other meanings. */
static struct gpu *gpu_behind(int fd)
{
    struct sys_stat status;
    if (sys_fstat(fd, &status) < 0)
        return NULL;
    for (struct gpu *gpu = process.gpus; gpu < process.gpus + process.gpu_count; gpu++)
        if (__atomic_load_n(&gpu->render_inode, __ATOMIC_ACQUIRE) == status.inode &&
            gpu->render_device == status.device)
            return gpu;
    return NULL;
}

/* A GPU outside the slice is hidden from the runtime, so whoever allocates on it is graphics, and none of ours. */
static int allocate_by_drm(const struct driver_call *call)
{
    const union amdgpu_gem_create *request = call->arguments;
    struct gpu *gpu = gpu_behind(call->fd);
    if (!gpu || !gpu->is_granted || !(request->in.domains & AMDGPU_DOMAIN_VRAM) || !request->in.bytes)
        return driver_forward(call);
    struct claim claim;
    int result = allocate(call, gpu, request->in.bytes, false, &claim);
    if (result >= 0)
        buffers_created(gem_handle(call, request->handle), &claim.charge);
    return result;
}

static int create_user_queue(const struct driver_call *call)
{
    const struct amdgpu_user_queue *request = call->arguments;
    const struct gpu *gpu = gpu_behind(call->fd);
    if (!gpu || !gpu->is_masked || request->operation != AMDGPU_USER_QUEUE_CREATE ||
        request->engine != AMDGPU_ENGINE_COMPUTE)
        return driver_forward(call);
    log_line(LOG_ERROR, "refusing a queue on GPU %lu: DRM user queues have no CU mask (unset HSA_ENABLE_DRM_DEBUG)",
             (uint64_t)gpu->shares[0].grant_index);
    return driver_refuse(call, ERR_PERM);
}

static int drm_call(const struct driver_call *call, unsigned number)
{
    if (number == AMDGPU_GEM_CREATE)
        return allocate_by_drm(call);
    if (number == DRM_GEM_CLOSE)
        return close_handle(call, gem_handle(call, *(uint32_t *)call->arguments));
    if (number == AMDGPU_USER_QUEUE)
        return create_user_queue(call);
    int result = driver_forward(call);
    const struct drm_prime *prime = call->arguments;
    if (result >= 0 && number == DRM_HANDLE_TO_FD)
        buffers_exported(gem_handle(call, prime->handle), prime->dmabuf_fd);
    else if (result >= 0 && number == DRM_FD_TO_HANDLE)
        buffers_imported(gem_handle(call, prime->handle), prime->dmabuf_fd);
    return result;
}

int ioctl_hook(int fd, unsigned long request, void *arguments, SITE_AFTER_3)
{
    const struct driver_call call = {site, fd, request, arguments};
    unsigned type = request >> 8 & 0xff, number = request & 0xff;
    /* Waiting for the GPU goes through the event calls. */
    if (type == IOCTL_KFD && arguments && (number < KFD_FIRST_EVENT_CALL || number > KFD_LAST_EVENT_CALL))
        return kfd_call(&call, number);
    /* A process that never opened KFD uses DRM for graphics or video. */
    if (type == IOCTL_DRM && arguments && process_is_joined())
        return drm_call(&call, number);
    return driver_forward(&call);
}
