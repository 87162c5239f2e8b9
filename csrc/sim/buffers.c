/* A process's buffers: their charge, their lifetime and the memory behind them.
 *
 * A buffer costs no host memory until it is written. It starts as an anonymous mapping, and moves
 * into a sparse file of its own when it is exported or mapped a second time.
 */
#include "driver.h"

#define OFFSET_SHIFT 40 /* an mmap offset is a buffer's number plus one, above a position in it */
#define PAGE_PRESENT_OR_SWAPPED (3ULL << 62)

static struct table buffers;
static struct buffer **by_shared_index; /* made at the first export or import */

void buffers_reset(struct buffer *storage)
{
    buffers =
        (struct table){.items = (char *)storage, .item_bytes = sizeof *storage, .capacity = MAX_BUFFERS, .fixed = true};
    by_shared_index = NULL;
}

static u32 own_slot(void)
{
    return OWNER_SLOT(joined_process()->owner);
}

struct usage *own_usage(u32 gpu)
{
    return &this_machine()->books->usage[gpu][own_slot()];
}

static u32 number_of(const struct buffer *buffer)
{
    return (u32)(buffer - (const struct buffer *)buffers.items);
}

static struct buffer *add_buffer(u32 gpu, u64 bytes, u32 flags, enum origin origin)
{
    struct process_record *record = &this_machine()->books->processes[own_slot()];
    u32 number;
    struct buffer *buffer = table_add(&buffers, &number);
    if (buffer) {
        *buffer = (struct buffer){
            .link = buffer->link, .flags = flags, .bytes = bytes, .handles = 1, .gpu = (u8)gpu, .origin = origin};
        record->buffer_extent = buffers.count;
        record->live_buffers++;
    }
    return buffer;
}

/* The new buffer has one handle. */
int buffer_create(u32 gpu, u64 bytes, u32 flags, enum origin origin, struct buffer **created)
{
    if (bytes == 0) {
        return -EINVAL;
    }
    if (bytes >> OFFSET_SHIFT || (buffers.count == MAX_BUFFERS && !buffers.first_free)) {
        return -ENOMEM;
    }
    bytes = round_up(bytes, PAGE_BYTES);
    if (flags & ALLOC_VRAM) {
        if (!books_charge(this_machine(), own_slot(), gpu, bytes)) {
            return -ENOMEM;
        }
        own_usage(gpu)->gem_created_bytes += origin == ORIGIN_GEM ? bytes : 0;
    }
    *created = add_buffer(gpu, bytes, flags, origin);
    return 0;
}

void buffer_drop_handle(struct buffer *buffer)
{
    if (--buffer->handles > 0) {
        return;
    }
    if ((buffer->flags & ALLOC_VRAM) && buffer->origin != ORIGIN_IMPORT) {
        struct usage *usage = own_usage(buffer->gpu);
        usage->gem_created_bytes -= buffer->origin == ORIGIN_GEM ? buffer->bytes : 0;
        FETCH_SUB(&usage->vram_bytes, buffer->bytes);
    }
    if (buffer->shared) {
        by_shared_index[buffer->shared - 1] = NULL;
        shared_release(this_machine(), buffer->shared - 1, joined_process()->owner);
    }
    this_machine()->books->processes[own_slot()].live_buffers--;
    table_remove(&buffers, number_of(buffer));
}

static bool prepare_sharing(void)
{
    if (!by_shared_index) {
        by_shared_index = calloc(MAX_SHARED_BUFFERS, sizeof(struct buffer *));
    }
    return by_shared_index != NULL;
}

/* Adds a handle to the buffer that a token names. */
int buffer_import(struct ipc_token token, struct buffer **imported)
{
    const struct machine *machine = this_machine();
    u32 owner = joined_process()->owner;
    if (token.index >= MAX_SHARED_BUFFERS || token.serial != shared_token(machine, (u32)token.index).serial) {
        return -EINVAL;
    }
    if (!prepare_sharing()) {
        return -ENOMEM;
    }
    struct buffer *buffer = by_shared_index[token.index];
    if (buffer) {
        buffer->handles++;
        *imported = buffer;
        return 0;
    }
    int result = shared_hold(machine, token, owner);
    if (result != 0) {
        return result;
    }
    const struct shared_buffer *shared = &machine->books->shared[token.index];
    buffer = add_buffer(shared->gpu, shared->bytes, shared->flags, ORIGIN_IMPORT);
    if (!buffer) {
        shared_release(machine, (u32)token.index, owner);
        return -ENOMEM;
    }
    buffer->shared = (u32)token.index + 1;
    by_shared_index[token.index] = buffer;
    *imported = buffer;
    return 0;
}

int buffer_import_dmabuf(int fd, struct buffer **imported)
{
    int index = shared_find(this_machine(), fd);
    return index < 0 ? index : buffer_import(shared_token(this_machine(), (u32)index), imported);
}

static void *map_file(const struct buffer *buffer, void *address, u64 bytes, int flags, u64 offset)
{
    int fd = shared_open(this_machine(), buffer->shared - 1, O_CLOEXEC);
    if (fd < 0) {
        errno = -fd;
        return MAP_FAILED;
    }
    /* A mapping would keep the lock, and with it the buffer, long after the runtime has let go. */
    struct flock unlock = {.l_type = F_UNLCK};
    fcntl(fd, F_OFD_SETLK, &unlock);
    void *mapping = kernel_mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (flags & MAP_FIXED), fd, offset);
    close(fd);
    if (mapping != MAP_FAILED) {
        madvise(mapping, bytes, MADV_RANDOM);
    }
    return mapping;
}

/* Copies only the pages that hold something. Without a page map, all have to be looked at. */
static bool save_written_pages(const struct buffer *buffer, int fd)
{
    static const u8 zeros[PAGE_BYTES];
    u64 entries[512];
    bool saved = true;
    int pagemap = kernel_open(AT_FDCWD, "/proc/self/pagemap", O_RDONLY | O_CLOEXEC, 0);
    for (u64 page = 0; saved && page < buffer->bytes / PAGE_BYTES; page++) {
        u64 entry_offset = (buffer->address / PAGE_BYTES + page) * sizeof(u64);
        if (page % COUNT(entries) == 0 &&
            (pagemap < 0 || pread(pagemap, entries, sizeof entries, (off_t)entry_offset) != sizeof entries)) {
            memset(entries, 0xff, sizeof entries);
        }
        const void *contents = pointer_to(buffer->address + page * PAGE_BYTES);
        if ((entries[page % COUNT(entries)] & PAGE_PRESENT_OR_SWAPPED) && memcmp(contents, zeros, PAGE_BYTES) != 0) {
            saved = pwrite(fd, contents, PAGE_BYTES, (off_t)(page * PAGE_BYTES)) == PAGE_BYTES;
        }
    }
    if (pagemap >= 0) {
        close(pagemap);
    }
    return saved;
}

static bool move_into_file(struct buffer *buffer)
{
    int fd = shared_open(this_machine(), buffer->shared - 1, O_CLOEXEC);
    if (fd < 0) {
        return false;
    }
    bool saved = save_written_pages(buffer, fd);
    close(fd);
    void *address = pointer_to(buffer->address);
    if (!saved || map_file(buffer, address, buffer->bytes, MAP_FIXED, 0) == MAP_FAILED) {
        return false;
    }
    madvise(address, buffer->bytes, MADV_DONTFORK);
    return true;
}

/* Returns the index of the buffer among the shared ones, or an error. */
int buffer_share(struct buffer *buffer)
{
    u32 owner = joined_process()->owner;
    if (buffer->shared) {
        return (int)buffer->shared - 1;
    }
    if (!(buffer->flags & (ALLOC_VRAM | ALLOC_GTT))) {
        return -EPERM;
    }
    int index = prepare_sharing() ? shared_create(this_machine(), owner, buffer) : -ENOMEM;
    if (index < 0) {
        return index;
    }
    buffer->shared = (u32)index + 1;
    if (buffer->anonymous && is_mapped(buffer->address) && !move_into_file(buffer)) {
        buffer->shared = 0;
        shared_release(this_machine(), (u32)index, owner);
        return -ENOMEM;
    }
    buffer->anonymous = false;
    by_shared_index[index] = buffer;
    return index;
}

/* Returns a descriptor, or an error. */
int buffer_export_dmabuf(struct buffer *buffer, int flags)
{
    int index = buffer_share(buffer);
    return index < 0 ? index : shared_open(this_machine(), (u32)index, flags);
}

u64 buffer_mmap_offset(const struct buffer *buffer)
{
    return (u64)(number_of(buffer) + 1) << OFFSET_SHIFT;
}

/* GPU addresses are host addresses here, so a mapping for the GPU is made for the host, in the range
 * that the runtime has reserved for it. Where there is no such range, nothing can use the mapping. */
int buffer_map_reserved(struct buffer *buffer, u64 address, u64 offset, u64 bytes)
{
    if (offset > buffer->bytes || bytes > buffer->bytes - offset) {
        return -EINVAL;
    }
    if (!buffer->shared || !address || !bytes || !is_mapped(address) || !is_mapped(address + bytes - 1)) {
        return 0;
    }
    return map_file(buffer, pointer_to(address), bytes, MAP_FIXED, offset) == MAP_FAILED ? -errno : 0;
}

/* Always writable: the engine uses the same mapping, also of memory that the CPU may not touch. */
static void *map_buffer(struct buffer *buffer, void *address, u64 bytes, int flags, u64 position)
{
    if (!buffer || position + bytes > buffer->bytes) {
        errno = EINVAL;
        return MAP_FAILED;
    }
    bool at_home = (flags & MAP_FIXED) && address == pointer_to(buffer->address) && position == 0;
    if (at_home && !buffer->shared && !buffer->anonymous) {
        buffer->anonymous = true;
        return kernel_mmap(address, bytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    }
    int index = buffer_share(buffer);
    if (index < 0) {
        errno = -index;
        return MAP_FAILED;
    }
    return map_file(buffer, address, bytes, flags, position);
}

void *buffers_mmap(void *address, u64 bytes, int flags, u64 offset)
{
    struct process *process = joined_process();
    pthread_mutex_lock(&process->lock);
    struct buffer *buffer = table_get(&buffers, (u32)(offset >> OFFSET_SHIFT) - 1);
    void *mapping = map_buffer(buffer, address, bytes, flags, offset & ((1ULL << OFFSET_SHIFT) - 1));
    pthread_mutex_unlock(&process->lock);
    return mapping;
}

/* The buffer around an address. This searches them all, so it is for rare or large operations. */
bool buffers_find(u64 address, struct buffer *copy)
{
    struct process *process = joined_process();
    bool found = false;
    pthread_mutex_lock(&process->lock);
    for (u32 number = 0; !found && number < buffers.count; number++) {
        const struct buffer *buffer = table_get(&buffers, number);
        found = buffer && buffer->address && address - buffer->address < buffer->bytes;
        if (found) {
            *copy = *buffer;
        }
    }
    pthread_mutex_unlock(&process->lock);
    return found;
}
