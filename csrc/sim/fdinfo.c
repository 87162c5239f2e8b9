/* /proc/PID/fdinfo/FD of a render node, where nvtop and AMD SMI read the memory of each process. */
#include "driver.h"

#include <sys/sysmacros.h>

#define FDINFO "/fdinfo/"
#define OFFSET_FIELD "pos:"
#define COMMON_BYTES 512 /* for the lines that every descriptor has */

void fdinfo_show_memory_under(const struct device_file *file)
{
    u32 owner = joined_process()->owner;
    this_machine()->books->vm_files[file->gpu][OWNER_SLOT(owner)] = (struct vm_file){owner, (u32)file->serial};
}

static bool is_number(const char *text)
{
    return *text && text[strspn(text, "0123456789")] == '\0';
}

static bool is_fdinfo(const char *path)
{
    const char *folder = starts_with(path, "/proc/") ? strstr(path, FDINFO) : NULL;
    return folder && is_number(folder + strlen(FDINFO));
}

/* The host may have several simulated machines, whose nodes all look alike. */
static bool is_of_this_machine(const char *fdinfo_path)
{
    const char *folder = strstr(fdinfo_path, FDINFO);
    char path[PATH_MAX];
    struct stat opened;
    struct stat own;
    if (!format_path(path, "%.*s/fd/%s", (int)(folder - fdinfo_path), fdinfo_path, folder + strlen(FDINFO)) ||
        syscall(SYS_newfstatat, AT_FDCWD, path, &opened, 0) != 0) {
        return false;
    }
    u32 node_minor = minor(device_number(opened.st_mode, (u64)opened.st_size));
    return format_path(path, "%s/sysroot/dev/dri/%s%u", machine_folder(), node_minor < 128 ? "card" : "renderD",
                       node_minor) &&
           syscall(SYS_newfstatat, AT_FDCWD, path, &own, 0) == 0 && own.st_dev == opened.st_dev &&
           own.st_ino == opened.st_ino;
}

/* As in the kernel, only buffers count here: memory that a prefetch moved into VRAM does not. */
static size_t write_driver_lines(const struct device_file *file, char *text, size_t room)
{
    const struct machine *machine = this_machine();
    const struct books *books = machine->books;
    u32 pasid = 0;
    unsigned long long vram_kib = 0;
    for (u32 slot = 0; slot < books_slot_extent(books); slot++) {
        struct vm_file vm = books->vm_files[file->gpu][slot];
        if (vm.serial == file->serial && books_owner_alive(books, vm.owner)) {
            pasid = PASID(slot);
            vram_kib = LOAD(&books->usage[file->gpu][slot].vram_bytes) / 1024;
        }
    }
    return (size_t)snprintf(text, room,
                            "drm-driver:\tamdgpu\ndrm-client-id:\t%u\ndrm-pdev:\t%.15s\npasid:\t%u\n"
                            "drm-memory-vram:\t%llu KiB\ndrm-memory-gtt: \t0 KiB\ndrm-memory-cpu: \t0 KiB\n",
                            (u32)file->serial + 1, machine->gpus[file->gpu].pci_address, pasid, vram_kib);
}

static int open_with_driver_lines(const char *path, int flags)
{
    char text[2 * COMMON_BYTES] = "";
    struct device_file file;
    int fd = kernel_open(AT_FDCWD, path, O_RDONLY | O_CLOEXEC, 0);
    if (fd < 0) {
        return -ENOSYS;
    }
    ssize_t length = read(fd, text, COMMON_BYTES);
    close(fd);
    if (length <= 0 || !device_at_offset(strtoull(text + strlen(OFFSET_FIELD), NULL, 10), &file) || file.gpu < 0) {
        return -ENOSYS;
    }
    if (!is_of_this_machine(path)) {
        return -EACCES;
    }
    return open_contents(text, (size_t)length + write_driver_lines(&file, text + length, COMMON_BYTES), flags);
}

/* A descriptor or an error. -ENOSYS: `path` is not the fdinfo of a render node. */
int fdinfo_open(int folder_fd, const char *path, int flags)
{
    if (!path || !machine_folder()) {
        return -ENOSYS;
    }
    if (folder_fd == AT_FDCWD || !is_number(path)) {
        return is_fdinfo(path) ? open_with_driver_lines(path, flags) : -ENOSYS;
    }
    char whole[PATH_MAX];
    return absolute_path(folder_fd, path, whole) && is_fdinfo(whole) ? open_with_driver_lines(whole, flags) : -ENOSYS;
}
