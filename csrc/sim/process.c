/* Finds the machine, and enters a process in its books when it first needs the GPU. */
#include "driver.h"
#include "engine.h"

#include <semaphore.h>

#define BUFFER_FILE_BYTES ((u64)MAX_BUFFERS * sizeof(struct buffer))

static struct machine machine;
static int machine_error;
static pthread_once_t machine_once = PTHREAD_ONCE_INIT;

/* On a page that fork wipes, so a child starts as a stranger however it was made. */
static struct process *process;

static sem_t slot_claimed;

/* NULL when no machine is named. Remembered at start, since programs clear their environment. */
const char *machine_folder(void)
{
    static const char *folder;
    static char copy[PATH_MAX];
    if (!LOAD(&folder)) {
        const char *value = getenv("VGPU_SIM_MACHINE");
        size_t length = value ? strlen(value) : 0;
        if (length > 0 && length < sizeof copy) {
            memcpy(copy, value, length + 1);
            STORE(&folder, copy);
        }
    }
    return folder;
}

__attribute__((constructor)) static void remember_folder(void)
{
    machine_folder();
}

static void open_this_machine(void)
{
    void *page = kernel_mmap(NULL, PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED || madvise(page, PAGE_BYTES, MADV_WIPEONFORK) != 0) {
        machine_error = -errno;
    } else {
        machine_error = machine_open(&machine, machine_folder());
        STORE(&process, page);
    }
    if (machine_error) {
        warn("cannot open the machine in %s: %s", machine_folder(), strerror(-machine_error));
    }
}

/* NULL if there is none, or it cannot be opened. */
const struct machine *this_machine(void)
{
    if (!machine_folder()) {
        return NULL;
    }
    pthread_once(&machine_once, open_this_machine);
    if (machine_error) {
        return NULL;
    }
    machine_follow_switches(&machine);
    return &machine;
}

struct process *joined_process(void)
{
    struct process *candidate = LOAD(&process);
    return candidate && LOAD(&candidate->owner) ? candidate : NULL;
}

/* A slot lives as long as the thread that claimed it, and the program's own threads may end early. */
static void *keep_slot(void *unused)
{
    u32 owner = books_claim_slot(machine.books);
    process->claimed_owner = owner;
    sem_post(&slot_claimed);
    if (owner) {
        for (;;) {
            pause();
        }
    }
    return unused;
}

static u32 claim_slot(void)
{
    if (process->claimed_owner) {
        return process->claimed_owner;
    }
    sem_init(&slot_claimed, 0, 0);
    if (!start_thread(keep_slot, "vgpu-sim-alive")) {
        return 0;
    }
    while (sem_wait(&slot_claimed) != 0) {
    }
    return process->claimed_owner;
}

static struct buffer *create_buffer_file(u32 slot)
{
    int fd = machine_create_file(&machine, PROCESS_FILES, slot, BUFFER_FILE_BYTES);
    if (fd < 0) {
        return NULL;
    }
    void *storage = kernel_mmap(NULL, BUFFER_FILE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (storage == MAP_FAILED) {
        close(fd);
        return NULL;
    }
    madvise(storage, BUFFER_FILE_BYTES, MADV_RANDOM);
    madvise(storage, BUFFER_FILE_BYTES, MADV_DONTFORK);
    madvise(storage, BUFFER_FILE_BYTES, MADV_DONTDUMP);
    /* The descriptor stays open for this lock, which tells our PID to other PID namespaces. */
    struct flock lock = {.l_type = F_RDLCK};
    fcntl(fd, F_SETLK, &lock);
    return storage;
}

static int join(void)
{
    struct books *books = machine.books;
    u32 owner = claim_slot();
    if (!owner) {
        warn("cannot add a process: a machine holds %d, and each needs one more thread", MAX_PROCESSES);
        return -ENOMEM;
    }
    u32 slot = OWNER_SLOT(owner);
    struct buffer *storage = create_buffer_file(slot);
    if (!storage) {
        warn("cannot create a file in %s/processes: %s", machine.folder, strerror(errno));
        return -ENOMEM;
    }
    for (u32 gpu = 0; gpu < machine.gpu_count; gpu++) {
        books->usage[gpu][slot] = (struct usage){0};
        books->migrated_bytes[gpu][slot] = 0;
    }
    books->processes[slot] = (struct process_record){.pid_namespace = pid_namespace(), .pid = (u32)getpid()};
    books_publish_slot(books, slot);

    /* After a fork these hold the parent's state. */
    buffers_reset(storage);
    kfd_memory_reset();
    gem_reset();
    svm_reset();
    events_reset();
    queues_reset();
    clock_reset();
    kernels_reset();
    process->first_open = LOAD(&books->opens);
    STORE(&process->owner, owner);
    return 0;
}

int process_join(void)
{
    if (!this_machine()) {
        return -ENODEV;
    }
    pthread_mutex_lock(&process->lock);
    int result = process->owner ? 0 : join();
    pthread_mutex_unlock(&process->lock);
    return result;
}
