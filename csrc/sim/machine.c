/* A machine's folder: its GPUs, its books and its numbered files. */
#include "books.h"

#define NAME_BYTES 24

static int read_gpus(struct machine *machine)
{
    char path[PATH_MAX];
    if (!format_path(path, "%s/gpus", machine->folder)) {
        return -ENAMETOOLONG;
    }
    int fd = kernel_open(AT_FDCWD, path, O_RDONLY | O_CLOEXEC, 0);
    if (fd < 0) {
        return -errno;
    }
    ssize_t bytes = read(fd, machine->gpus, sizeof machine->gpus);
    close(fd);
    if (bytes < 0 || (size_t)bytes % sizeof(struct gpu) != 0) {
        return -EBADMSG;
    }
    machine->gpu_count = (u32)((size_t)bytes / sizeof(struct gpu));
    return 0;
}

static void read_clock(struct machine *machine)
{
    char path[PATH_MAX];
    int fd = format_path(path, "%s/clock", machine->folder) ? kernel_open(AT_FDCWD, path, O_RDONLY | O_CLOEXEC, 0) : -1;
    if (fd >= 0) {
        machine->has_clock = read(fd, &machine->stall_ns, sizeof machine->stall_ns) == sizeof machine->stall_ns;
        close(fd);
    }
}

int machine_open(struct machine *machine, const char *folder)
{
    char path[PATH_MAX];
    struct stat status;
    machine->folder = folder;
    if (!format_path(path, "%s/books", folder)) {
        return -ENAMETOOLONG;
    }
    read_clock(machine);
    int fd = kernel_open(AT_FDCWD, path, O_RDWR | O_CLOEXEC | O_NOFOLLOW, 0);
    if (fd < 0) {
        return -errno;
    }
    void *books = MAP_FAILED;
    if (kernel_fstat(fd, &status) == 0 &&
        ((u64)status.st_size >= sizeof(struct books) || ftruncate(fd, sizeof(struct books)) == 0)) {
        books = kernel_mmap(NULL, sizeof(struct books), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    }
    int result = books == MAP_FAILED ? -errno : 0;
    close(fd);
    if (result != 0) {
        return result;
    }
    /* On a disk, read-ahead would fill the page cache with the file's holes. */
    madvise(books, sizeof(struct books), MADV_RANDOM);
    madvise(books, sizeof(struct books), MADV_DONTDUMP);
    machine->books = books;
    machine->switches = LOAD(&machine->books->switches);
    result = read_gpus(machine);
    if (result != 0) {
        machine_close(machine);
    }
    return result;
}

/* For a process that was started before a switch. None had /dev/kfd open then, so none holds an index into `gpus`. */
void machine_follow_switches(struct machine *machine)
{
    u64 switches = LOAD(&machine->books->switches);
    if (LOAD(&machine->switches) != switches && read_gpus(machine) == 0) {
        STORE(&machine->switches, switches);
    }
}

/* KFD takes no new process during a switch or a reset, nor after a reset that failed. */
bool machine_is_kfd_locked(const struct machine *machine)
{
    char path[PATH_MAX];
    return format_path(path, "%s/kfd-lock", machine->folder) && syscall(SYS_faccessat, AT_FDCWD, path, F_OK) == 0;
}

void machine_close(struct machine *machine)
{
    munmap(machine->books, sizeof(struct books));
}

int machine_find_gpu(const struct machine *machine, u32 gpu_id)
{
    for (u32 gpu = 0; gpu < machine->gpu_count; gpu++) {
        if (machine->gpus[gpu].id == gpu_id) {
            return (int)gpu;
        }
    }
    return -1;
}

/* Other users can write here, so no link is followed. */
static int open_file_folder(const struct machine *machine, const char *folder, u64 number, char name[NAME_BYTES])
{
    char path[PATH_MAX];
    (void)snprintf(name, NAME_BYTES, "%llu", (unsigned long long)number);
    if (!format_path(path, "%s/%s", machine->folder, folder)) {
        errno = ENAMETOOLONG;
        return -1;
    }
    return kernel_open(AT_FDCWD, path, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC, 0);
}

/* These two return a descriptor, or -1 and errno. */
int machine_create_file(const struct machine *machine, const char *folder, u64 number, u64 bytes)
{
    char name[NAME_BYTES];
    int folder_fd = open_file_folder(machine, folder, number, name);
    if (folder_fd < 0) {
        return -1;
    }
    int fd = create_for_everyone(folder_fd, name, bytes);
    close(folder_fd);
    return fd;
}

int machine_open_file(const struct machine *machine, const char *folder, u64 number, int flags)
{
    char name[NAME_BYTES];
    int folder_fd = open_file_folder(machine, folder, number, name);
    if (folder_fd < 0) {
        return -1;
    }
    int fd = kernel_open(folder_fd, name, flags | O_NOFOLLOW | O_NONBLOCK, 0);
    close(folder_fd);
    return fd;
}

void machine_remove_file(const struct machine *machine, const char *folder, u64 number)
{
    char name[NAME_BYTES];
    int folder_fd = open_file_folder(machine, folder, number, name);
    if (folder_fd >= 0) {
        unlinkat(folder_fd, name, 0);
        close(folder_fd);
    }
}
