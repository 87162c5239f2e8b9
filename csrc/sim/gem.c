/* GEM handles. Each opening of a render node numbers its own from 1, and has one at most for a buffer. */
#include "driver.h"

enum { VA_MAP = 1, VA_REPLACE = 4 };
enum { METADATA_SET = 1, METADATA_GET = 2 };
enum { OP_GET_CREATE_INFO = 0 };

struct gem_handle {
    u32 link;
    struct buffer *buffer;
};

struct opening {
    u32 link;
    u64 serial;
    struct table handles;
};

static struct table openings;

void gem_reset(void)
{
    openings = (struct table){.item_bytes = sizeof(struct opening)};
}

static struct table *handles_of(const struct device_file *file)
{
    u32 number;
    struct opening *opening;
    for (number = 0; number < openings.count; number++) {
        opening = table_get(&openings, number);
        if (opening && opening->serial == file->serial) {
            return &opening->handles;
        }
    }
    opening = table_add(&openings, &number);
    if (!opening) {
        return NULL;
    }
    opening->serial = file->serial;
    opening->handles.item_bytes = sizeof(struct gem_handle);
    return &opening->handles;
}

static struct buffer *buffer_of(const struct table *handles, u32 handle)
{
    const struct gem_handle *found = table_get(handles, handle - 1);
    return found ? found->buffer : NULL;
}

/* Takes over one of the buffer's handles, and drops it if it is not needed. */
static int add_handle(struct table *handles, struct buffer *buffer, u32 *handle)
{
    for (u32 known = 1; buffer->gem_handles > 0 && known <= handles->count; known++) {
        if (buffer_of(handles, known) == buffer) {
            buffer_drop_handle(buffer);
            *handle = known;
            return 0;
        }
    }
    u32 number;
    struct gem_handle *added = table_add(handles, &number);
    if (!added) {
        buffer_drop_handle(buffer);
        return -ENOMEM;
    }
    added->buffer = buffer;
    buffer->gem_handles++;
    *handle = number + 1;
    return 0;
}

static int create(struct table *handles, u32 gpu, union arguments *arguments)
{
    struct gem_create call = arguments->gem_create;
    struct buffer *buffer;
    u32 flags = call.domains & GEM_DOMAIN_VRAM ? ALLOC_VRAM : ALLOC_GTT;
    int result = buffer_create(gpu, call.bytes, flags, ORIGIN_GEM, &buffer);
    if (result != 0) {
        return result;
    }
    arguments->gem_create = (struct gem_create){0};
    return add_handle(handles, buffer, &arguments->number);
}

static int import_descriptor(struct table *handles, struct prime_handle *call)
{
    struct buffer *buffer;
    int result = buffer_import_dmabuf(call->fd, &buffer);
    return result ? result : add_handle(handles, buffer, &call->handle);
}

static int export_descriptor(struct buffer *buffer, struct prime_handle *call)
{
    int fd = buffer_export_dmabuf(buffer, (int)call->flags);
    if (fd < 0) {
        return fd;
    }
    call->fd = fd;
    return 0;
}

/* Only ROCr reserves its GPU addresses on the host too, and it maps only buffers that it imported.
 * An unmapping leaves the host's mapping for the runtime to replace. */
static int change_mapping(struct buffer *buffer, const struct gem_va *call)
{
    bool maps = call->operation == VA_MAP || call->operation == VA_REPLACE;
    return maps && buffer->origin != ORIGIN_GEM ? buffer_map_reserved(buffer, call->address, call->offset, call->bytes)
                                                : 0;
}

static int exchange_metadata(struct buffer *buffer, struct gem_metadata *call)
{
    int index = buffer_share(buffer);
    if (index < 0) {
        return index;
    }
    struct buffer_metadata *stored = &this_machine()->books->shared[index].metadata;
    if (call->operation == METADATA_SET && call->data.bytes <= sizeof call->data.words) {
        *stored = call->data;
    } else if (call->operation == METADATA_GET) {
        call->data = *stored;
    } else {
        return -EINVAL;
    }
    return 0;
}

static int describe(const struct buffer *buffer, const struct gem_op *call)
{
    struct gem_create *answer = pointer_to(call->value);
    if (call->operation != OP_GET_CREATE_INFO || !answer) {
        return -EINVAL;
    }
    u64 domain = buffer->flags & ALLOC_VRAM ? GEM_DOMAIN_VRAM : GEM_DOMAIN_GTT;
    *answer = (struct gem_create){.bytes = buffer->bytes, .alignment = PAGE_BYTES, .domains = domain};
    return 0;
}

static int serve(struct table *handles, u32 gpu, u32 number, union arguments *arguments)
{
    struct buffer *buffer = buffer_of(handles, arguments->number);
    switch (number) {
    case DRM_GEM_CREATE:
        return create(handles, gpu, arguments);
    case DRM_PRIME_FD_TO_HANDLE:
        return import_descriptor(handles, &arguments->prime_handle);
    case DRM_GEM_CLOSE:
        if (!buffer) {
            return -EINVAL;
        }
        table_remove(handles, arguments->number - 1);
        buffer->gem_handles--;
        buffer_drop_handle(buffer);
        return 0;
    case DRM_PRIME_HANDLE_TO_FD:
        return buffer ? export_descriptor(buffer, &arguments->prime_handle) : -ENOENT;
    case DRM_GEM_VA:
        return buffer ? change_mapping(buffer, &arguments->gem_va) : -ENOENT;
    case DRM_GEM_METADATA:
        return buffer ? exchange_metadata(buffer, &arguments->gem_metadata) : -ENOENT;
    case DRM_GEM_OP:
        return buffer ? describe(buffer, &arguments->gem_op) : -ENOENT;
    case DRM_GEM_MMAP:
    case DRM_GEM_WAIT_IDLE:
        if (!buffer) {
            return -ENOENT;
        }
        arguments->wide_number = number == DRM_GEM_MMAP ? buffer_mmap_offset(buffer) : 0;
        return 0;
    default:
        return -EINVAL;
    }
}

int gem_ioctl(const struct device_file *file, u32 number, union arguments *arguments)
{
    int result = process_join();
    if (result != 0) {
        return result;
    }
    struct process *process = joined_process();
    pthread_mutex_lock(&process->lock);
    struct table *handles = handles_of(file);
    result = handles ? serve(handles, (u32)file->gpu, number, arguments) : -ENOMEM;
    pthread_mutex_unlock(&process->lock);
    return result;
}
