/* Who is alive, and how much of each card is in use.
 *
 * A slot's state is one word. Its low half is a robust futex that holds a thread id: the kernel clears
 * the id when that thread ends, by exit, exec or SIGKILL, before it releases the process's files and
 * locks. So liveness costs one load, whatever the PID namespace, file system or closed descriptors.
 * The high half counts the uses of the slot, and says whether its counters are valid yet.
 */
#include "books.h"

#define THREAD_ID_MASK 0x3fffffffULL
#define PUBLISHED (1ULL << 32)
#define USE_SHIFT 33
#define MAX_USES (UINT32_MAX / MAX_PROCESSES)

/* Takes a free slot for the life of the calling thread, which must use no robust mutex.
 * Returns the new owner, or 0 if all slots are taken. */
u32 books_claim_slot(struct books *books)
{
    static struct {
        void *first;
        long futex_offset;
        void *volatile pending;
    } robust_list;
    robust_list.first = &robust_list;
    robust_list.pending = NULL;
    if (syscall(SYS_set_robust_list, &robust_list, sizeof robust_list) != 0) {
        return 0;
    }
    u64 thread_id = (u64)syscall(SYS_gettid);
    for (u32 slot = 0; slot < MAX_PROCESSES; slot++) {
        u64 state = LOAD(&books->slot_states[slot]);
        u64 use = (state >> USE_SHIFT) % MAX_USES + 1;
        if (!(state & THREAD_ID_MASK) && SWAP_IF(&books->slot_states[slot], &state, use << USE_SHIFT | thread_id)) {
            /* Only now: a thread of another PID namespace, with our id, could have won the slot. */
            robust_list.pending = &books->slot_states[slot];
            raise_to(&books->slot_extent, slot + 1);
            return (u32)use * MAX_PROCESSES + slot;
        }
    }
    return 0;
}

void books_publish_slot(struct books *books, u32 slot)
{
    FETCH_ADD(&books->slot_states[slot], PUBLISHED);
}

/* The living owner of a slot, or 0. */
u32 books_slot_owner(const struct books *books, u32 slot)
{
    u64 state = LOAD(&books->slot_states[slot]);
    return (state & THREAD_ID_MASK) && (state & PUBLISHED) ? (u32)(state >> USE_SHIFT) * MAX_PROCESSES + slot : 0;
}

bool books_owner_alive(const struct books *books, u32 owner)
{
    return owner != 0 && books_slot_owner(books, OWNER_SLOT(owner)) == owner;
}

u32 books_slot_extent(const struct books *books)
{
    return (u32)smaller(LOAD(&books->slot_extent), MAX_PROCESSES);
}

u64 pid_namespace(void)
{
    struct stat status;
    return syscall(SYS_newfstatat, AT_FDCWD, "/proc/self/ns/pid", &status, 0) == 0 ? status.st_ino : 0;
}

/* A process's id as the caller would see it: the kernel translates the holder of a POSIX lock.
 * Where the caller cannot see the process, it is the id in the process's own namespace. */
u32 books_visible_pid(const struct machine *machine, u32 slot, u64 own_namespace)
{
    const struct process_record *record = &machine->books->processes[slot];
    struct flock lock = {.l_type = F_WRLCK};
    if (record->pid_namespace == own_namespace) {
        return record->pid;
    }
    int fd = machine_open_file(machine, PROCESS_FILES, slot, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        fcntl(fd, F_GETLK, &lock);
        close(fd);
    }
    return lock.l_type != F_UNLCK && lock.l_pid > 0 ? (u32)lock.l_pid : record->pid;
}

static u64 allocated_bytes(const struct machine *machine, u32 gpu)
{
    const struct books *books = machine->books;
    /* Shared buffers first: one that leaves its payer's counter meanwhile must not count twice. */
    u64 bytes = shared_unpaid_bytes(machine, gpu);
    u32 extent = books_slot_extent(books);
    for (u32 slot = 0; slot < extent; slot++) {
        if (books_slot_owner(books, slot)) {
            bytes += LOAD(&books->usage[gpu][slot].vram_bytes);
        }
    }
    return bytes;
}

/* Allocations evict migrated memory, so it counts only as far as they leave room for it. */
static u64 with_migrated(const struct machine *machine, u32 gpu, u64 allocated)
{
    const struct books *books = machine->books;
    u64 migrated = 0, total = machine->gpus[gpu].total_bytes;
    u32 extent = books_slot_extent(books);
    for (u32 slot = 0; slot < extent; slot++) {
        if (books_slot_owner(books, slot)) {
            migrated += LOAD(&books->migrated_bytes[gpu][slot]);
        }
    }
    return allocated + smaller(migrated, total - smaller(total, allocated + LOAD(&books->gpus[gpu].graphics_bytes)));
}

u64 books_vram_bytes(const struct machine *machine, u32 gpu)
{
    return with_migrated(machine, gpu, allocated_bytes(machine, gpu));
}

u64 books_process_bytes(const struct books *books, u32 slot, u32 gpu)
{
    return LOAD(&books->usage[gpu][slot].vram_bytes) + LOAD(&books->migrated_bytes[gpu][slot]);
}

/* All use of one PCI device: every partition, and graphics. */
u64 books_card_bytes(const struct machine *machine, const char *pci_address)
{
    u64 bytes = 0;
    for (u32 gpu = 0; gpu < machine->gpu_count; gpu++) {
        if (strcmp(machine->gpus[gpu].pci_address, pci_address) == 0) {
            bytes += books_vram_bytes(machine, gpu) + LOAD(&machine->books->gpus[gpu].graphics_bytes);
        }
    }
    return bytes;
}

/* KFD's idea of free memory, which knows nothing of graphics, of buffers made through DRM and of migrated memory. */
u64 books_available_bytes(const struct machine *machine, u32 gpu)
{
    const struct books *books = machine->books;
    u64 used = allocated_bytes(machine, gpu);
    u32 extent = books_slot_extent(books);
    for (u32 slot = 0; slot < extent; slot++) {
        if (books_slot_owner(books, slot)) {
            used -= smaller(used, LOAD(&books->usage[gpu][slot].gem_created_bytes));
        }
    }
    u64 total = machine->gpus[gpu].total_bytes;
    return (total - smaller(total, used)) & ~(2 * MIB - 1);
}

/* Takes VRAM if the card has room. The claim stands only if nobody else was granted any since the sum
 * began. Then use only fell while it was summed, so the card is never overbooked, and the peak never
 * holds two allocations that did not exist together. */
static bool take_vram(const struct machine *machine, u32 slot, u32 gpu, u64 *counter, u64 bytes)
{
    struct gpu_books *card = &machine->books->gpus[gpu];
    u64 total = machine->gpus[gpu].total_bytes;
    for (;;) {
        u64 grants = LOAD(&card->grants);
        u64 used = allocated_bytes(machine, gpu);
        if (bytes > total - smaller(total, used + LOAD(&card->graphics_bytes))) {
            if (LOAD(&card->grants) != grants) {
                continue;
            }
            return false;
        }
        u64 peak = with_migrated(machine, gpu, used + bytes);
        FETCH_ADD(counter, bytes);
        u64 own = books_process_bytes(machine->books, slot, gpu);
        if (SWAP_IF(&card->grants, &grants, grants + 1)) {
            raise_to(&card->peak_bytes, peak);
            raise_to(&machine->books->usage[gpu][slot].peak_bytes, own);
            return true;
        }
        FETCH_SUB(counter, bytes);
    }
}

bool books_charge(const struct machine *machine, u32 slot, u32 gpu, u64 bytes)
{
    if (take_vram(machine, slot, gpu, &machine->books->usage[gpu][slot].vram_bytes, bytes)) {
        return true;
    }
    FETCH_ADD(&machine->books->gpus[gpu].refusals, 1);
    return false;
}

bool books_migrate_in(const struct machine *machine, u32 slot, u32 gpu, u64 bytes)
{
    if (!take_vram(machine, slot, gpu, &machine->books->migrated_bytes[gpu][slot], bytes)) {
        return false;
    }
    FETCH_ADD(&machine->books->usage[gpu][slot].kfd_handle_bytes, bytes);
    return true;
}

void books_migrate_out(const struct machine *machine, u32 slot, u32 gpu, u64 bytes)
{
    FETCH_SUB(&machine->books->migrated_bytes[gpu][slot], bytes);
    FETCH_SUB(&machine->books->usage[gpu][slot].kfd_handle_bytes, bytes);
}
