/* The driver boundary. Whichever API asked, all VRAM and every queue is got through these calls. */
#include "events.h"
#include "hooks.h"
#include "kernel.h"
#include "log.h"
#include "memory/allocations.h"
#include "memory/budget.h"
#include "memory/prefetches.h"
#include "queues.h"
#include "size.h"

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

static bool is_apu(const struct site *site, int render_fd)
{
    struct amdgpu_device_info device = {0};
    struct amdgpu_info query = {&device, sizeof device, AMDGPU_INFO_DEVICE, {0}};
    driver_forward(&(struct driver_call){site, render_fd, AMDGPU_INFO_REQUEST, &query});
    return device.flags & AMDGPU_DEVICE_IS_APU;
}

static int acquire_vm(const struct driver_call *call)
{
    const struct kfd_acquire_vm *request = call->arguments;
    struct sys_stat status;
    int result = driver_forward(call);
    if (result < 0 || sys_fstat(request->render_fd, &status) < 0)
        return result;
    for (struct gpu *gpu = process.gpus; gpu < process.gpus + process.gpu_count; gpu++) {
        if (gpu->node.gpu_id == request->gpu_id) {
            gpu->is_apu = gpu->is_granted && is_apu(call->site, request->render_fd);
            gpu->render_device = status.device;
            __atomic_store_n(&gpu->render_inode, status.inode, __ATOMIC_RELEASE);
        }
    }
    return result;
}

static int set_xnack_mode(const struct driver_call *call)
{
    int result = driver_forward(call);
    if (result >= 0)
        prefetches_note_xnack_mode(*(int32_t *)call->arguments);
    return result;
}

static bool has_seen_kfd;

bool driver_has_seen_kfd(void)
{
    return __atomic_load_n(&has_seen_kfd, __ATOMIC_RELAXED);
}

static int kfd_call(const struct driver_call *call, unsigned number)
{
    if (!driver_has_seen_kfd())
        __atomic_store_n(&has_seen_kfd, true, __ATOMIC_RELAXED);
    if (!process_join(call->site->library))
        return driver_refuse(call, ERR_PERM);
    switch (number) {
    case KFD_ACQUIRE_VM:
        return acquire_vm(call);
    case KFD_SVM:
        return prefetches_set_attributes(call);
    case KFD_SET_XNACK_MODE:
        return set_xnack_mode(call);
    case KFD_AVAILABLE_MEMORY:
        return report_available(call);
    case KFD_CREATE_QUEUE:
    case KFD_UPDATE_QUEUE:
    case KFD_SET_CU_MASK:
    case KFD_MAKE_COOPERATIVE:
    case KFD_DESTROY_QUEUE:
        return queues_call(call, number);
    default:
        return allocations_kfd_call(call, number);
    }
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
    struct gpu *gpu = gpu_behind(call->fd);
    return gpu && gpu->is_granted ? allocations_create_by_drm(call, gpu) : driver_forward(call);
}

static int create_user_queue(const struct driver_call *call)
{
    const struct amdgpu_user_queue *request = call->arguments;
    struct gpu *gpu = gpu_behind(call->fd);
    if (!gpu || !gpu->is_granted || request->operation != AMDGPU_USER_QUEUE_CREATE ||
        request->engine != AMDGPU_ENGINE_COMPUTE || queues_admit_unmaskable(call, gpu))
        return driver_forward(call);
    log_line(LOG_ERROR, "refusing a queue on GPU %lu: DRM user queues have no CU mask (unset HSA_ENABLE_DRM_DEBUG)",
             gpu->machine_index);
    return driver_refuse(call, ERR_PERM);
}

static int drm_call(const struct driver_call *call, unsigned number)
{
    if (number == AMDGPU_GEM_CREATE)
        return allocate_by_drm(call);
    if (number == AMDGPU_USER_QUEUE)
        return create_user_queue(call);
    return allocations_drm_call(call, number);
}

int ioctl_hook(int fd, unsigned long request, void *arguments, SITE_AFTER_3)
{
    const struct driver_call call = {site, fd, request, arguments};
    unsigned type = request >> 8 & 0xff, number = request & 0xff;
    bool is_about_events = number >= KFD_CREATE_EVENT && number <= KFD_WAIT_EVENTS;
    if (type == IOCTL_KFD && arguments)
        return is_about_events ? events_call(&call, number) : kfd_call(&call, number);
    /* A process that never opened KFD uses DRM for graphics or video. */
    if (type == IOCTL_DRM && arguments && process_is_joined())
        return drm_call(&call, number);
    return driver_forward(&call);
}
