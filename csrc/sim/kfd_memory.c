/* KFD's memory calls, which work on handles to buffers. */
#include "driver.h"

struct handle {
    u32 link;
    u32 gpu_id;
    u32 pin;      /* number of its pinned range plus one, or 0 */
    bool created; /* by ALLOC, not by an import */
    struct buffer *buffer;
    u64 mapped_on[MAX_GPUS / 64];
};

/* Pinned host memory that the GPU knows by another address. */
struct pin {
    u32 link;
    u64 gpu_address, host_address, bytes;
};

static struct table handles;
static struct table pins;

void kfd_memory_reset(void)
{
    handles = (struct table){.item_bytes = sizeof(struct handle)};
    pins = (struct table){.item_bytes = sizeof(struct pin)};
}

u8 *host_address(u64 gpu_address)
{
    struct process *process = joined_process();
    if (LOAD(&pins.count) == 0) {
        return pointer_to(gpu_address);
    }
    u64 address = gpu_address;
    pthread_mutex_lock(&process->lock);
    for (u32 number = 0; number < pins.count; number++) {
        const struct pin *pin = table_get(&pins, number);
        if (pin && gpu_address - pin->gpu_address < pin->bytes) {
            address = pin->host_address + (gpu_address - pin->gpu_address);
        }
    }
    pthread_mutex_unlock(&process->lock);
    return pointer_to(address);
}

static struct handle *find_handle(u64 value)
{
    struct handle *handle = table_get(&handles, (u32)value);
    return handle && handle->gpu_id == value >> 32 ? handle : NULL;
}

/* Takes over one of the buffer's handles, and drops it on failure. */
static struct handle *add_handle(struct buffer *buffer, u32 gpu_id, u64 *value)
{
    u32 number;
    struct handle *handle = table_add(&handles, &number);
    if (!handle) {
        buffer_drop_handle(buffer);
        return NULL;
    }
    handle->gpu_id = gpu_id;
    handle->buffer = buffer;
    *value = (u64)gpu_id << 32 | number;
    return handle;
}

static int free_memory(u64 value)
{
    struct handle *handle = find_handle(value);
    if (!handle) {
        return -EINVAL;
    }
    for (size_t i = 0; i < COUNT(handle->mapped_on); i++) {
        if (handle->mapped_on[i]) {
            return -EBUSY;
        }
    }
    struct buffer *buffer = handle->buffer;
    if (handle->created && (buffer->flags & ALLOC_VRAM)) {
        FETCH_SUB(&own_usage(buffer->gpu)->kfd_handle_bytes, buffer->bytes);
    }
    if (handle->created) {
        /* The runtime reuses the address at once, while other handles may keep the buffer. */
        buffer->address = 0;
        buffer->anonymous = false;
    }
    if (handle->pin) {
        table_remove(&pins, handle->pin - 1);
    }
    table_remove(&handles, (u32)value);
    buffer_drop_handle(buffer);
    return 0;
}

static int pin_host_memory(struct handle *handle, const struct alloc_memory *call)
{
    u32 number;
    struct pin *pin = table_add(&pins, &number);
    if (!pin) {
        free_memory(call->handle);
        return -ENOMEM;
    }
    *pin = (struct pin){pin->link, call->address, call->mmap_offset, handle->buffer->bytes};
    handle->pin = number + 1;
    return 0;
}

static int alloc_memory(struct alloc_memory *call)
{
    int gpu = machine_find_gpu(this_machine(), call->gpu_id);
    if (gpu < 0 || !(call->flags & ALLOC_KINDS)) {
        return -EINVAL;
    }
    /* A queue's ring is mapped twice in a row, and asked for at double its size. */
    u64 bytes = call->flags & ALLOC_AQL_QUEUE ? call->bytes / 2 : call->bytes;
    struct buffer *buffer;
    int result = buffer_create((u32)gpu, bytes, call->flags, ORIGIN_KFD, &buffer);
    if (result != 0) {
        return result;
    }
    buffer->address = call->address;
    struct handle *handle = add_handle(buffer, call->gpu_id, &call->handle);
    if (!handle) {
        return -ENOMEM;
    }
    handle->created = true;
    if (call->flags & ALLOC_VRAM) {
        FETCH_ADD(&own_usage((u32)gpu)->kfd_handle_bytes, buffer->bytes);
    } else if ((call->flags & ALLOC_USERPTR) && call->mmap_offset != call->address) {
        return pin_host_memory(handle, call);
    }
    call->mmap_offset = buffer_mmap_offset(buffer);
    return 0;
}

static int set_mapped(struct map_memory *call, bool mapped)
{
    struct handle *handle = find_handle(call->handle);
    const u32 *gpu_ids = pointer_to(call->gpu_ids);
    if (call->count == 0 || call->done > call->count) {
        return -EINVAL;
    }
    if (!gpu_ids) {
        return -EFAULT;
    }
    if (!handle) {
        return -ENOMEM;
    }
    for (; call->done < call->count; call->done++) {
        int gpu = machine_find_gpu(this_machine(), gpu_ids[call->done]);
        if (gpu < 0) {
            return -EINVAL;
        }
        u64 bit = 1ULL << (gpu % 64);
        handle->mapped_on[gpu / 64] = (handle->mapped_on[gpu / 64] & ~bit) | (mapped ? bit : 0);
    }
    return 0;
}

static int export_dmabuf(struct export_dmabuf *call)
{
    const struct handle *handle = find_handle(call->handle);
    int fd = handle ? buffer_export_dmabuf(handle->buffer, (int)call->flags) : -EINVAL;
    if (fd < 0) {
        return fd;
    }
    call->fd = fd;
    return 0;
}

static int get_dmabuf_info(struct dmabuf_info *call)
{
    const struct machine *machine = this_machine();
    int index = shared_find(machine, call->fd);
    if (index < 0) {
        return index;
    }
    const struct shared_buffer *shared = &machine->books->shared[index];
    call->bytes = shared->bytes;
    call->metadata_bytes = 0;
    call->gpu_id = machine->gpus[shared->gpu].id;
    call->flags = shared->flags & (ALLOC_VRAM | ALLOC_GTT | ALLOC_PUBLIC);
    return 0;
}

static int finish_import(struct buffer *buffer, u32 gpu_id, u64 address, u64 *handle)
{
    bool known_gpu = machine_find_gpu(this_machine(), gpu_id) >= 0;
    int result = known_gpu ? buffer_map_reserved(buffer, address, 0, buffer->bytes) : -EINVAL;
    if (result != 0) {
        buffer_drop_handle(buffer);
        return result;
    }
    return add_handle(buffer, gpu_id, handle) ? 0 : -ENOMEM;
}

static int import_dmabuf(struct import_dmabuf *call)
{
    struct buffer *buffer;
    int result = buffer_import_dmabuf(call->fd, &buffer);
    return result ? result : finish_import(buffer, call->gpu_id, call->address, &call->handle);
}

static int ipc_export(struct ipc_export *call)
{
    const struct handle *handle = find_handle(call->handle);
    int index = handle ? buffer_share(handle->buffer) : -EINVAL;
    if (index < 0) {
        return index;
    }
    call->token = shared_token(this_machine(), (u32)index);
    return 0;
}

static int ipc_import(struct ipc_import *call)
{
    struct buffer *buffer;
    int result = buffer_import(call->token, &buffer);
    if (result != 0) {
        return result;
    }
    call->mmap_offset = buffer_mmap_offset(buffer);
    return finish_import(buffer, call->gpu_id, call->address, &call->handle);
}

static int serve(u32 number, union arguments *arguments)
{
    switch (number) {
    case KFD_ALLOC_MEMORY_OF_GPU:
        return alloc_memory(&arguments->alloc_memory);
    case KFD_FREE_MEMORY_OF_GPU:
        return free_memory(arguments->wide_number);
    case KFD_MAP_MEMORY_TO_GPU:
    case KFD_UNMAP_MEMORY_FROM_GPU:
        return set_mapped(&arguments->map_memory, number == KFD_MAP_MEMORY_TO_GPU);
    case KFD_EXPORT_DMABUF:
        return export_dmabuf(&arguments->export_dmabuf);
    case KFD_GET_DMABUF_INFO:
        return get_dmabuf_info(&arguments->dmabuf_info);
    case KFD_IMPORT_DMABUF:
        return import_dmabuf(&arguments->import_dmabuf);
    case KFD_IPC_EXPORT_HANDLE:
        return ipc_export(&arguments->ipc_export);
    case KFD_IPC_IMPORT_HANDLE:
        return ipc_import(&arguments->ipc_import);
    default:
        return -EINVAL;
    }
}

int kfd_memory_ioctl(u32 number, union arguments *arguments)
{
    struct process *process = joined_process();
    pthread_mutex_lock(&process->lock);
    int result = serve(number, arguments);
    pthread_mutex_unlock(&process->lock);
    return result;
}
