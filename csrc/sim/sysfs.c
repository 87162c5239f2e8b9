/* The files of a card's PCI device that follow the books. */
#include "books.h"

#define PCI_DEVICE "%s/sysroot/sys/bus/pci/devices/%s"

_Static_assert(METRICS_BYTES <= SMALL_FILE_BYTES, "gpu_metrics is written as a small file");

static size_t write_used_bytes(const struct machine *machine, const char *pci_address, char *contents)
{
    unsigned long long bytes = books_card_bytes(machine, pci_address);
    return (size_t)snprintf(contents, SMALL_FILE_BYTES, "%llu\n", bytes);
}

static size_t write_busy_percent(const struct machine *machine, const char *pci_address, char *contents)
{
    return (size_t)snprintf(contents, SMALL_FILE_BYTES, "%u\n", sensors_read(machine, pci_address).busy_percent);
}

static const struct live_file {
    const char *name;
    size_t (*write)(const struct machine *, const char *pci_address, char *contents);
} live_files[] = {
    {"mem_info_vram_used", write_used_bytes},
    {"mem_info_vis_vram_used", write_used_bytes},
    {"gpu_busy_percent", write_busy_percent},
    {"gpu_metrics", sensors_write_metrics},
};

/* vgpu.simulator.resets puts a folder in place of each sensor of a hung card: it opens, and cannot be read. */
static bool is_regular_file(const char *path)
{
    struct stat status;
    return syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0) == 0 && S_ISREG(status.st_mode);
}

/* A descriptor with the current figure, or an error. -ENOSYS: the file at `path` is an ordinary one. */
int sysfs_open_live_file(const struct machine *machine, const char *path, int flags)
{
    const char *name = strrchr(path, '/') + 1;
    /* A write would change the file and not the machine. */
    if (strcmp(name, "current_compute_partition") == 0 && (flags & O_ACCMODE) != O_RDONLY) {
        return -EROFS;
    }
    for (size_t i = 0; i < COUNT(live_files); i++) {
        char resolved[PATH_MAX];
        if (strcmp(name, live_files[i].name) == 0 && is_regular_file(path) && realpath(path, resolved)) {
            char contents[SMALL_FILE_BYTES];
            *strrchr(resolved, '/') = '\0';
            return open_contents(contents, live_files[i].write(machine, strrchr(resolved, '/') + 1, contents), flags);
        }
    }
    return -ENOSYS;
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
            char contents[SMALL_FILE_BYTES];
            replace_file(fd, live_files[i].name, contents, live_files[i].write(machine, pci_address, contents));
        }
        close(fd);
    }
    return sysfs_refresh_processes(machine, 0);
}
