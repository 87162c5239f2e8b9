#include "allocations.h"

#include "buffers.h"
#include "log.h"
#include "refusals.h"
#include "spills.h"

static struct record_key kfd_handle(const struct driver_call *call, uint64_t handle)
{
    return (struct record_key){handle, call->fd, RECORD_KFD_HANDLE};
}

static struct record_key gem_handle(const struct driver_call *call, uint32_t handle)
{
    return (struct record_key){handle, call->fd, RECORD_GEM_HANDLE};
}

static bool is_for_kfd(const struct driver_call *call)
{
    return (call->request >> 8 & 0xff) == IOCTL_KFD;
}

/* The same request for GTT, the host memory that the driver maps for a GPU. Only the kind changes, so the buffer is
 * cached, mapped and freed as before. The driver itself serves an APU's VRAM this way. */
static int forward_as_gtt(const struct driver_call *call)
{
    if (is_for_kfd(call)) {
        struct kfd_allocate *request = call->arguments;
        uint32_t flags = request->flags;
        request->flags = (flags & ~(uint32_t)KFD_VRAM) | KFD_GTT;
        int result = driver_forward(call);
        request->flags = flags;
        return result;
    }
    union amdgpu_gem_create *request = call->arguments;
    uint64_t domains = request->in.domains;
    request->in.domains = AMDGPU_DOMAIN_GTT;
    int result = driver_forward(call);
    if (result < 0)
        request->in.domains = domains;
    return result;
}

static int spill(const struct driver_call *call, const struct gpu *gpu, struct charge *charge)
{
    int result = forward_as_gtt(call);
    if (result < 0)
        return result;
    *charge = spills_note(gpu, charge->bytes);
    if (!__atomic_exchange_n(&process.has_warned_of_spills, true, __ATOMIC_RELAXED))
        log_line(LOG_WARNING,
                 "GPU %lu has no room for the ROCm runtime's own buffers, so they go to host memory, which is slower "
                 "(free some memory, or raise the limit)",
                 gpu->machine_index);
    return result;
}

/* Charges first, so that two processes cannot both be promised the same room. The caller records the handle. */
static int allocate(const struct driver_call *call, struct gpu *gpu, uint64_t bytes, bool is_applications,
                    struct claim *claim)
{
    enum owner owner = is_applications || mark_for(MARK_ALLOCATING) ? OWNER_APPLICATION : OWNER_RUNTIME;
    if (!budget_claim(gpu, owner, whole_pages(bytes), claim))
        return claim->should_spill ? spill(call, gpu, &claim->charge) : driver_refuse(call, ERR_NOMEM);
    int result = driver_forward(call);
    if (result >= 0) {
        budget_confirm(claim);
        return result;
    }
    budget_refund(&claim->charge);
    /* The card can be full although the slice is not, if programs outside any slice use it. */
    if (library_errno(call->site->library) != ERR_NOMEM)
        return result;
    if (budget_is_vital(owner, bytes))
        return spill(call, gpu, &claim->charge);
    refusals_note((struct refusal){.gpu = gpu, .request_bytes = whole_pages(bytes), .card_asker = call->site->library});
    return result;
}

/* It carries some GPU's id too, even that of one outside the slice. */
static int pin_host_memory(const struct driver_call *call, uint64_t bytes)
{
    const struct kfd_allocate *request = call->arguments;
    int result = driver_forward(call);
    if (result >= 0) {
        struct charge charge = spills_note_pinned(whole_pages(bytes));
        buffers_created(kfd_handle(call, request->handle), &charge);
    }
    return result;
}

static int create_by_kfd(const struct driver_call *call)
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

int allocations_create_by_drm(const struct driver_call *call, struct gpu *gpu)
{
    const union amdgpu_gem_create *request = call->arguments;
    if (!(request->in.domains & AMDGPU_DOMAIN_VRAM) || !request->in.bytes)
        return driver_forward(call);
    struct claim claim;
    int result = allocate(call, gpu, request->in.bytes, false, &claim);
    if (result >= 0)
        buffers_created(gem_handle(call, request->handle), &claim.charge);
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

/* The driver writes the new handle to `answer`: 64 bits for KFD, 32 for DRM. */
static int import(const struct driver_call *call, struct shared_name name, const void *answer)
{
    enum import_verdict verdict = buffers_importing(name);
    if (verdict == IMPORT_REFUSED)
        return driver_refuse(call, ERR_NOMEM);
    int result = driver_forward(call);
    struct record_key handle =
        is_for_kfd(call) ? kfd_handle(call, *(const uint64_t *)answer) : gem_handle(call, *(const uint32_t *)answer);
    if (verdict == IMPORT_HELD)
        buffers_imported(result < 0 ? NULL : &handle, name);
    return result;
}

int allocations_kfd_call(const struct driver_call *call, unsigned number)
{
    const struct kfd_import_dmabuf *dmabuf_import = call->arguments;
    const struct kfd_ipc_import *token_import = call->arguments;
    switch (number) {
    case KFD_ALLOCATE:
        return create_by_kfd(call);
    case KFD_FREE:
        return close_handle(call, kfd_handle(call, *(uint64_t *)call->arguments));
    case KFD_IMPORT_DMABUF:
        return import(call, buffers_name_of_dmabuf(dmabuf_import->dmabuf_fd), &dmabuf_import->handle);
    case KFD_IPC_IMPORT:
        return import(call, buffers_name_of_token(token_import->token), &token_import->handle);
    default:
        break;
    }
    int result = driver_forward(call);
    const struct kfd_export_dmabuf *dmabuf_export = call->arguments;
    const struct kfd_ipc_export *token_export = call->arguments;
    if (result >= 0 && number == KFD_EXPORT_DMABUF)
        buffers_exported(kfd_handle(call, dmabuf_export->handle), buffers_name_of_dmabuf(dmabuf_export->dmabuf_fd));
    else if (result >= 0 && number == KFD_IPC_EXPORT)
        buffers_exported(kfd_handle(call, token_export->handle), buffers_name_of_token(token_export->token));
    return result;
}

int allocations_drm_call(const struct driver_call *call, unsigned number)
{
    const struct drm_prime *prime = call->arguments;
    if (number == DRM_GEM_CLOSE)
        return close_handle(call, gem_handle(call, *(uint32_t *)call->arguments));
    if (number == DRM_FD_TO_HANDLE)
        return import(call, buffers_name_of_dmabuf(prime->dmabuf_fd), &prime->handle);
    int result = driver_forward(call);
    if (result >= 0 && number == DRM_HANDLE_TO_FD)
        buffers_exported(gem_handle(call, prime->handle), buffers_name_of_dmabuf(prime->dmabuf_fd));
    return result;
}
