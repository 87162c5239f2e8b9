/* Exported buffers, which live until the last handle and the last dma-buf descriptor have gone.
 *
 * A process with a handle is listed as a holder. Each descriptor carries a shared OFD lock on the
 * buffer's file, so the kernel tracks it through dup, fork, sockets and close. Whoever finds a buffer
 * with neither frees it.
 *
 * `state` is 0 when free, and otherwise a serial number above a count of changes. Adding a holder is a
 * change, so a reference that moves from a descriptor to a handle cannot be missed in both places.
 */
#include "books.h"

#define SERIAL_SHIFT 24
#define BEING_FILLED 1

static u32 extent(const struct books *books)
{
    return (u32)smaller(LOAD(&books->shared_extent), MAX_SHARED_BUFFERS);
}

static int open_file(const struct machine *machine, u64 serial, int flags)
{
    int fd = machine_open_file(machine, BUFFER_FILES, serial, O_RDWR | flags);
    return fd < 0 ? -errno : fd;
}

/* Returns the index of a new shared buffer that `owner` holds and pays for, or an error. */
int shared_create(const struct machine *machine, u32 owner, const struct buffer *buffer)
{
    struct books *books = machine->books;
    u64 serial = FETCH_ADD(&books->exports, 1) + 1;
    struct stat status = {0};
    int fd = machine_create_file(machine, BUFFER_FILES, serial, buffer->bytes);
    if (fd < 0) {
        return -ENOMEM;
    }
    kernel_fstat(fd, &status);
    close(fd);
    for (u32 index = 0; index < MAX_SHARED_BUFFERS; index++) {
        struct shared_buffer *shared = &books->shared[index];
        u64 state = LOAD(&shared->state);
        if (state == 0 && SWAP_IF(&shared->state, &state, BEING_FILLED)) {
            *shared = (struct shared_buffer){.state = BEING_FILLED,
                                             .inode = status.st_ino,
                                             .bytes = buffer->bytes,
                                             .payer = owner,
                                             .gpu = buffer->gpu,
                                             .flags = buffer->flags,
                                             .holders = {owner}};
            STORE(&shared->state, serial << SERIAL_SHIFT);
            raise_to(&books->shared_extent, index + 1);
            return (int)index;
        }
    }
    machine_remove_file(machine, BUFFER_FILES, serial);
    return -ENOMEM;
}

/* A new dma-buf descriptor, or an error. The caller holds the buffer. */
int shared_open(const struct machine *machine, u32 index, int flags)
{
    struct flock lock = {.l_type = F_RDLCK};
    int fd = open_file(machine, shared_token(machine, index).serial, flags & O_CLOEXEC);
    if (fd >= 0 && fcntl(fd, F_OFD_SETLK, &lock) != 0) {
        close(fd);
        return -ENOLCK;
    }
    return fd;
}

/* The index of the buffer behind a dma-buf descriptor, or an error. */
int shared_find(const struct machine *machine, int fd)
{
    const struct books *books = machine->books;
    struct stat status;
    if (kernel_fstat(fd, &status) != 0) {
        return -EBADF;
    }
    for (u32 index = 0; index < extent(books); index++) {
        const struct shared_buffer *shared = &books->shared[index];
        if (LOAD(&shared->state) > BEING_FILLED && shared->inode == status.st_ino &&
            shared->bytes == (u64)status.st_size) {
            return (int)index;
        }
    }
    return -EINVAL;
}

struct ipc_token shared_token(const struct machine *machine, u32 index)
{
    return (struct ipc_token){LOAD(&machine->books->shared[index].state) >> SERIAL_SHIFT, index};
}

static bool has_holder(const struct books *books, const struct shared_buffer *shared)
{
    for (u32 i = 0; i < MAX_HOLDERS; i++) {
        if (books_owner_alive(books, LOAD(&shared->holders[i]))) {
            return true;
        }
    }
    return false;
}

/* Frees the buffer if nothing refers to it. Returns whether it lives on. */
static bool survives(const struct machine *machine, struct shared_buffer *shared)
{
    u64 state = LOAD(&shared->state);
    if (state <= BEING_FILLED) {
        return false;
    }
    if (has_holder(machine->books, shared)) {
        return true;
    }
    u64 serial = state >> SERIAL_SHIFT;
    int fd = open_file(machine, serial, O_CLOEXEC);
    if (fd < 0 && fd != -ENOENT) {
        return true;
    }
    struct flock lock = {.l_type = F_WRLCK};
    bool in_use = fd >= 0 && fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    if (!in_use && SWAP_IF(&shared->state, &state, 0)) {
        /* Stale mappings of the file would keep its pages in RAM. */
        if (fd >= 0 && ftruncate(fd, 0) == 0) {
            machine_remove_file(machine, BUFFER_FILES, serial);
        }
    } else if (!in_use) {
        in_use = state >> SERIAL_SHIFT == serial;
    }
    if (fd >= 0) {
        close(fd);
    }
    return in_use;
}

static void remove_holder(struct shared_buffer *shared, u32 owner)
{
    for (u32 i = 0; i < MAX_HOLDERS; i++) {
        u32 expected = owner;
        SWAP_IF(&shared->holders[i], &expected, 0);
    }
}

static bool add_holder(const struct books *books, struct shared_buffer *shared, u32 owner)
{
    for (u32 i = 0; i < MAX_HOLDERS; i++) {
        u32 holder = LOAD(&shared->holders[i]);
        if (!books_owner_alive(books, holder) && SWAP_IF(&shared->holders[i], &holder, owner)) {
            return true;
        }
    }
    return false;
}

/* Makes `owner`, which is not yet one, a holder. */
int shared_hold(const struct machine *machine, struct ipc_token token, u32 owner)
{
    if (token.index >= MAX_SHARED_BUFFERS || token.serial == 0) {
        return -EINVAL;
    }
    struct shared_buffer *shared = &machine->books->shared[token.index];
    if (!survives(machine, shared)) {
        return -EINVAL;
    }
    if (!add_holder(machine->books, shared, owner)) {
        return -ENOMEM;
    }
    u64 state = LOAD(&shared->state);
    while (state >> SERIAL_SHIFT == token.serial) {
        u64 changes = (state + 1) & ((1ULL << SERIAL_SHIFT) - 1);
        if (SWAP_IF(&shared->state, &state, token.serial << SERIAL_SHIFT | changes)) {
            return 0;
        }
    }
    remove_holder(shared, owner);
    return -EINVAL;
}

/* `owner` has closed its last handle and, if it was the payer, has lowered its counter already. */
void shared_release(const struct machine *machine, u32 index, u32 owner)
{
    struct shared_buffer *shared = &machine->books->shared[index];
    u32 payer = owner;
    SWAP_IF(&shared->payer, &payer, 0);
    remove_holder(shared, owner);
    survives(machine, shared);
}

/* VRAM that outlived its creator, or its creator's handles. */
u64 shared_unpaid_bytes(const struct machine *machine, u32 gpu)
{
    struct books *books = machine->books;
    u64 bytes = 0;
    for (u32 index = 0, end = extent(books); index < end; index++) {
        struct shared_buffer *shared = &books->shared[index];
        u64 serial = LOAD(&shared->state) >> SERIAL_SHIFT;
        if (serial == 0 || shared->gpu != gpu || books_owner_alive(books, LOAD(&shared->payer))) {
            continue;
        }
        u64 vram_bytes = shared->flags & ALLOC_VRAM ? shared->bytes : 0;
        if (survives(machine, shared) && LOAD(&shared->state) >> SERIAL_SHIFT == serial) {
            bytes += vram_bytes;
        }
    }
    return bytes;
}
