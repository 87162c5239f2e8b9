/* The parts of the KFD and DRM interfaces that the shim reads. The kernel tells requests apart by type and number
 * alone, and structures only grow at their ends. */
#ifndef VGPU_KERNEL_H
#define VGPU_KERNEL_H

#include "loader/library.h"

enum { IOCTL_KFD = 'K', IOCTL_DRM = 'd' };

enum kfd_request {
    KFD_CREATE_QUEUE = 0x02,
    KFD_DESTROY_QUEUE = 0x03,
    KFD_UPDATE_QUEUE = 0x07,
    KFD_CREATE_EVENT = 0x08, /* the event calls reach from here */
    KFD_DESTROY_EVENT = 0x09,
    KFD_WAIT_EVENTS = 0x0c, /* to here */
    KFD_ACQUIRE_VM = 0x15,
    KFD_ALLOCATE = 0x16,
    KFD_FREE = 0x17,
    KFD_SET_CU_MASK = 0x1a,
    KFD_IMPORT_DMABUF = 0x1d,
    KFD_MAKE_COOPERATIVE = 0x1e, /* ALLOC_QUEUE_GWS */
    KFD_SVM = 0x20,
    KFD_SET_XNACK_MODE = 0x21,
    KFD_AVAILABLE_MEMORY = 0x23,
    KFD_EXPORT_DMABUF = 0x24,
    KFD_IPC_IMPORT = 0x80, /* these two are only in AMD's own build of the driver */
    KFD_IPC_EXPORT = 0x81,
};

#define KFD_DESTROY_QUEUE_REQUEST 0xc0084b03UL
#define KFD_UPDATE_QUEUE_REQUEST 0x40184b07UL
#define KFD_SET_CU_MASK_REQUEST 0x40104b1aUL
#define KFD_SVM_ONE_ATTRIBUTE_REQUEST 0xc0204b20UL
#define AMDGPU_INFO_REQUEST 0x40206445UL

enum { KFD_VRAM = 1, KFD_GTT = 2, KFD_USER_MEMORY = 4, KFD_AQL_QUEUE_MEMORY = 1 << 27 };
enum { KFD_QUEUE_PM4 = 0, KFD_QUEUE_AQL = 2, KFD_LOWEST_PRIORITY = 0, KFD_HIGHEST_PRIORITY = 15 };

struct kfd_create_queue {
    uint64_t ring_address;
    const uint64_t *write_index, *read_index;
    uint64_t doorbell_offset;
    uint32_t ring_bytes, gpu_id, type, percentage, priority, queue_id;
};

struct kfd_destroy_queue {
    uint32_t queue_id, padding;
};

struct kfd_update_queue {
    uint64_t ring_address;
    uint32_t queue_id, ring_bytes, percentage, priority;
};

struct kfd_set_cu_mask {
    uint32_t queue_id, bit_count;
    const uint32_t *words;
};

struct kfd_make_cooperative {
    uint32_t queue_id, resource_count; /* a count of 0 makes it an ordinary queue again */
};

enum { KFD_EVENT_MEMORY_FAULT = 8 };
#define KFD_LONGEST_WAIT_MS UINT32_C(0xfffffffe) /* one more is for ever */

struct kfd_create_event {
    uint64_t page_offset;
    uint32_t trigger_data, type, auto_reset, node, id, slot;
};

struct kfd_wait_events {
    const struct kfd_event {
        uint64_t age; /* of a signal's event; 0 where the runtime or the driver does not count them */
        uint64_t unused[4];
        uint32_t id, padding;
    } *events;
    uint32_t count, waits_for_all, timeout_ms, result;
};

struct kfd_acquire_vm {
    int32_t render_fd;
    uint32_t gpu_id;
};

struct kfd_allocate {
    uint64_t address, bytes, handle, mmap_offset;
    uint32_t gpu_id, flags;
};

struct kfd_import_dmabuf {
    uint64_t address, handle;
    uint32_t gpu_id;
    int32_t dmabuf_fd;
};

struct kfd_export_dmabuf {
    uint64_t handle;
    uint32_t flags;
    int32_t dmabuf_fd;
};

struct kfd_ipc_export {
    uint64_t handle, token[2];
};

struct kfd_ipc_import {
    uint64_t handle, address, mmap_offset, token[2];
};

enum { KFD_SVM_SET = 0, KFD_SVM_GET = 1 };
enum { KFD_SVM_PREFETCH = 1, KFD_SVM_SET_FLAGS = 5 };
enum { KFD_SVM_HOST_MEMORY = 0, KFD_SVM_ALWAYS_MAPPED = 0x40 };

struct kfd_svm {
    uint64_t address, bytes;
    uint32_t operation, count;
    struct kfd_svm_attribute {
        uint32_t type, value;
    } attributes[];
};

struct kfd_available_memory {
    uint64_t bytes;
    uint32_t gpu_id, padding;
};

enum drm_request {
    DRM_GEM_CLOSE = 0x09,
    DRM_HANDLE_TO_FD = 0x2d,
    DRM_FD_TO_HANDLE = 0x2e,
    AMDGPU_GEM_CREATE = 0x40,
    AMDGPU_USER_QUEUE = 0x56,
};

enum { AMDGPU_INFO_DEVICE = 0x16, AMDGPU_DEVICE_IS_APU = 1 };
enum { AMDGPU_DOMAIN_GTT = 2, AMDGPU_DOMAIN_VRAM = 4, AMDGPU_USER_QUEUE_CREATE = 1, AMDGPU_ENGINE_COMPUTE = 1 };

struct amdgpu_info {
    void *answer;
    uint32_t answer_bytes, query, unused[4];
};

struct amdgpu_device_info {
    uint64_t unused[17], flags;
};

struct drm_prime {
    uint32_t handle, flags;
    int32_t dmabuf_fd;
};

union amdgpu_gem_create {
    struct {
        uint64_t bytes, alignment, domains, flags;
    } in;
    uint32_t handle;
};

struct amdgpu_user_queue {
    uint32_t operation, queue_id, engine;
};

/* An ioctl on its way to the driver. */
struct driver_call {
    const struct site *site;
    int fd;
    unsigned long request;
    void *arguments;
};

static inline int driver_send(const struct driver_call *call, unsigned long request, void *arguments)
{
    return ((int (*)(int, unsigned long, ...))call->site->real)(call->fd, request, arguments);
}

static inline int driver_forward(const struct driver_call *call)
{
    return driver_send(call, call->request, call->arguments);
}

/* Never with EAGAIN or EINTR, on which the runtime loops. */
static inline int driver_refuse(const struct driver_call *call, int error)
{
    return library_fail(call->site->library, error);
}

#endif
