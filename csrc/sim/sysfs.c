/* The sysfs files that follow the books: each card's use, and KFD's folder for each process. */
#include "books.h"

#include <dirent.h>

#define KFD_PROCESSES "%s/sysroot/sys/devices/virtual/kfd/kfd/proc"
#define PCI_DEVICE "%s/sysroot/sys/bus/pci/devices/%s"
#define BUSY_WINDOW_NS 200000000ULL
#define CLOSE_MEMFD_ON_EXEC 1U
#define TEXT_BYTES 32

/* No GPU code runs, so a card counts as fully busy for a moment after each packet. */
static u64 busy_percent(const struct machine *machine, const char *pci_address)
{
    for (u32 gpu = 0; gpu < machine->gpu_count; gpu++) {
        u64 last_packet_ns = LOAD(&machine->books->gpus[gpu].last_packet_ns);
        if (strcmp(machine->gpus[gpu].pci_address, pci_address) == 0 && now_ns() - last_packet_ns < BUSY_WINDOW_NS) {
            return 100;
        }
    }
    return 0;
}

static const struct live_file {
    const char *name;
    u64 (*read)(const struct machine *, const char *pci_address);
} live_files[] = {
    {"mem_info_vram_used", books_card_bytes},
    {"mem_info_vis_vram_used", books_card_bytes},
    {"gpu_busy_percent", busy_percent},
};

static size_t number_text(char text[TEXT_BYTES], u64 value)
{
    return (size_t)snprintf(text, TEXT_BYTES, "%llu\n", (unsigned long long)value);
}

static int open_number(u64 value, int flags)
{
    char text[TEXT_BYTES];
    size_t length = number_text(text, value);
    int fd = (int)syscall(SYS_memfd_create, "sysfs", flags & O_CLOEXEC ? CLOSE_MEMFD_ON_EXEC : 0);
    if (fd < 0) {
        return -errno;
    }
    if (pwrite(fd, text, length, 0) != (ssize_t)length) {
        close(fd);
        return -ENOMEM;
    }
    return fd;
}

/* A descriptor with the current figure, or an error. -ENOSYS: the file at `path` is an ordinary one. */
int sysfs_open_live_file(const struct machine *machine, const char *path, int flags)
{
    const char *name = strrchr(path, '/') + 1;
    for (size_t i = 0; i < COUNT(live_files); i++) {
        char resolved[PATH_MAX];
        if (strcmp(name, live_files[i].name) == 0 && realpath(path, resolved)) {
            *strrchr(resolved, '/') = '\0';
            return open_number(live_files[i].read(machine, strrchr(resolved, '/') + 1), flags);
        }
    }
    return -ENOSYS;
}

static bool holds(int folder_fd, const char *name, const char *text, size_t length)
{
    char present[TEXT_BYTES];
    int fd = kernel_open(folder_fd, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0);
    if (fd < 0) {
        return false;
    }
    ssize_t count = read(fd, present, sizeof present);
    close(fd);
    return count == (ssize_t)length && memcmp(present, text, length) == 0;
}

/* By rename, so that no reader sees half a number. */
static void write_number(int folder_fd, const char *name, u64 value)
{
    char text[TEXT_BYTES];
    char draft[2 * TEXT_BYTES];
    size_t length = number_text(text, value);
    if (holds(folder_fd, name, text, length)) {
        return;
    }
    (void)snprintf(draft, sizeof draft, ".%ld.%llu", syscall(SYS_gettid), (unsigned long long)now_ns());
    int fd = create_for_everyone(folder_fd, draft, 0);
    if (fd < 0) {
        return;
    }
    if (write(fd, text, length) != (ssize_t)length || renameat(folder_fd, draft, folder_fd, name) != 0) {
        unlinkat(folder_fd, draft, 0);
    }
    close(fd);
}

static int open_folder(int parent_fd, const char *name)
{
    return kernel_open(parent_fd, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC, 0);
}

static void write_process(const struct machine *machine, int parent_fd, u32 slot, u32 pid)
{
    char name[TEXT_BYTES];
    (void)snprintf(name, sizeof name, "%u", pid);
    bool created = mkdirat(parent_fd, name, 0777) == 0;
    int fd = open_folder(parent_fd, name);
    if (fd < 0) {
        return;
    }
    if (created) {
        fchmod(fd, 0777);
    }
    write_number(fd, "pasid", 0x8000 + slot);
    for (u32 gpu = 0; gpu < machine->gpu_count; gpu++) {
        (void)snprintf(name, sizeof name, "vram_%u", machine->gpus[gpu].id);
        write_number(fd, name, LOAD(&machine->books->usage[gpu][slot].kfd_handle_bytes));
    }
    close(fd);
}

static DIR *list_folder(int parent_fd, const char *name)
{
    int fd = open_folder(parent_fd, name);
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);
    if (!folder && fd >= 0) {
        close(fd);
    }
    return folder;
}

static void remove_process(int parent_fd, const char *name)
{
    DIR *folder = list_folder(parent_fd, name);
    if (folder) {
        for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder)) {
            unlinkat(dirfd(folder), entry->d_name, 0);
        }
        closedir(folder);
        unlinkat(parent_fd, name, AT_REMOVEDIR);
    }
}

static bool contains(const u32 *pids, u32 count, u32 pid)
{
    for (u32 i = 0; i < count; i++) {
        if (pids[i] == pid) {
            return true;
        }
    }
    return false;
}

/* Brings the folder of one process up to date, or of all if `only_pid` is 0. */
int sysfs_refresh_processes(const struct machine *machine, u32 only_pid)
{
    char path[PATH_MAX];
    u32 pids[MAX_PROCESSES];
    u32 count = 0;
    DIR *folder = format_path(path, KFD_PROCESSES, machine->folder) ? list_folder(AT_FDCWD, path) : NULL;
    if (!folder) {
        return -ENOENT;
    }
    u64 namespace = pid_namespace();
    for (u32 slot = 0; slot < books_slot_extent(machine->books); slot++) {
        u32 pid = books_slot_owner(machine->books, slot) ? books_visible_pid(machine, slot, namespace) : 0;
        if (pid && (!only_pid || pid == only_pid)) {
            write_process(machine, dirfd(folder), slot, pid);
            pids[count++] = pid;
        }
    }
    for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder)) {
        u32 pid = (u32)strtoul(entry->d_name, NULL, 10);
        if (pid && (!only_pid || pid == only_pid) && !contains(pids, count, pid)) {
            remove_process(dirfd(folder), entry->d_name);
        }
    }
    closedir(folder);
    return 0;
}

/* Writes every figure out, for readers that do not have this library preloaded. */
int sysfs_refresh(const struct machine *machine)
{
    for (u32 gpu = 0; gpu < machine->gpu_count; gpu++) {
        const char *pci_address = machine->gpus[gpu].pci_address;
        char path[PATH_MAX];
        if (!format_path(path, PCI_DEVICE, machine->folder, pci_address)) {
            return -ENAMETOOLONG;
        }
        int fd = kernel_open(AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC, 0);
        if (fd < 0) {
            return -errno;
        }
        for (size_t i = 0; i < COUNT(live_files); i++) {
            write_number(fd, live_files[i].name, live_files[i].read(machine, pci_address));
        }
        close(fd);
    }
    return sysfs_refresh_processes(machine, 0);
}
