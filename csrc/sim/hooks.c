/* The hooks that open and list files, and that reach a device. */
#include "hook.h"

#include <dirent.h>
#include <dlfcn.h>
#include <stdarg.h>
#include <sys/ioctl.h>

#define TMPFILE_FLAG 020000000

typedef int (*entry_filter)(const struct dirent *);
typedef int (*entry_order)(const struct dirent **, const struct dirent **);

static struct {
    FILE *(*fopen)(const char *, const char *);
    DIR *(*opendir)(const char *);
    int (*scandir)(const char *, struct dirent ***, entry_filter, entry_order);
    int (*faccessat)(int, const char *, int, int);
    char *(*realpath)(const char *, char *);
} libc;

/* Done at start, because a later dlsym would clear the program's pending dlerror. */
__attribute__((constructor)) static void find_libc(void)
{
    if (LOAD(&libc.realpath)) {
        return;
    }
    libc.fopen = dlsym(RTLD_NEXT, "fopen");
    libc.opendir = dlsym(RTLD_NEXT, "opendir");
    libc.scandir = dlsym(RTLD_NEXT, "scandir");
    libc.faccessat = dlsym(RTLD_NEXT, "faccessat");
    /* Plain dlsym may give the oldest realpath, which cannot allocate its result. */
    void *current_realpath = dlvsym(RTLD_NEXT, "realpath", "GLIBC_2.3");
    STORE(&libc.realpath, current_realpath ? current_realpath : dlsym(RTLD_NEXT, "realpath"));
}

static int with_errno(int result)
{
    if (result < 0) {
        errno = -result;
        return -1;
    }
    return result;
}

/* Opens a device node, or a file whose contents are made now. -ENOSYS: `path` is neither. */
static int open_special(int folder_fd, const char *path, int flags)
{
    const char *inner = inside_sysroot(path);
    if (!inner) {
        return fdinfo_open(folder_fd, path, flags);
    }
    if (starts_with(inner, "/dev/")) {
        return device_open(path, flags);
    }
    const struct machine *machine = strstr(inner, "/kfd/") ? NULL : this_machine();
    return machine ? sysfs_open_live_file(machine, path, flags) : -ENOSYS;
}

static int open_path(int folder_fd, const char *path, int flags, mode_t mode)
{
    char buffer[PATH_MAX];
    path = redirect_at(folder_fd, path, buffer);
    int fd = open_special(folder_fd, path, flags);
    return fd == -ENOSYS ? kernel_open(folder_fd, path, flags, mode) : with_errno(fd);
}

HOOK(int, open, const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & (O_CREAT | TMPFILE_FLAG) ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return open_path(AT_FDCWD, path, flags, mode);
}
ALSO(open64, open);
ALSO(__open_2, open);
ALSO(__open64_2, open);

HOOK(int, openat, int folder_fd, const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & (O_CREAT | TMPFILE_FLAG) ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return open_path(folder_fd, path, flags, mode);
}
ALSO(openat64, openat);
ALSO(__openat_2, openat);
ALSO(__openat64_2, openat);

HOOK(FILE *, fopen, const char *path, const char *mode)
{
    char buffer[PATH_MAX];
    find_libc();
    path = redirect(path, buffer);
    bool writes_sysfs = mode[0] != 'r' && inside_sysroot(path) && starts_with(inside_sysroot(path), "/sys/");
    int fd = open_special(AT_FDCWD, path, (writes_sysfs ? O_WRONLY : O_RDONLY) | O_CLOEXEC);
    if (fd == -ENOSYS) {
        return libc.fopen(path, mode);
    }
    return with_errno(fd) < 0 ? NULL : fdopen(fd, "r");
}
ALSO(fopen64, fopen);

HOOK(DIR *, opendir, const char *path)
{
    char buffer[PATH_MAX];
    find_libc();
    return libc.opendir(redirect(path, buffer));
}

HOOK(int, scandir, const char *path, struct dirent ***entries, entry_filter filter, entry_order order)
{
    char buffer[PATH_MAX];
    find_libc();
    return libc.scandir(redirect(path, buffer), entries, filter, order);
}
ALSO(scandir64, scandir);

HOOK(char *, realpath, const char *path, char *resolved)
{
    char buffer[PATH_MAX];
    find_libc();
    return libc.realpath(redirect(path, buffer), resolved);
}
ALSO(__realpath_chk, realpath);

HOOK(int, access, const char *path, int mode)
{
    char buffer[PATH_MAX];
    return (int)syscall(SYS_faccessat, AT_FDCWD, redirect(path, buffer), mode);
}

HOOK(int, faccessat, int folder_fd, const char *path, int mode, int flags)
{
    char buffer[PATH_MAX];
    find_libc();
    return libc.faccessat(folder_fd, redirect_at(folder_fd, path, buffer), mode, flags);
}

HOOK(int, chdir, const char *path)
{
    char buffer[PATH_MAX];
    return (int)syscall(SYS_chdir, redirect(path, buffer));
}

HOOK(ssize_t, readlinkat, int folder_fd, const char *path, char *target, size_t bytes)
{
    char buffer[PATH_MAX];
    const char *node = opened_node(path, buffer);
    if (node) {
        bytes = smaller(bytes, strlen(node));
        memcpy(target, node, bytes);
        return (ssize_t)bytes;
    }
    return syscall(SYS_readlinkat, folder_fd, redirect_at(folder_fd, path, buffer), target, bytes);
}

HOOK(ssize_t, readlink, const char *path, char *target, size_t bytes)
{
    return hook_readlinkat(AT_FDCWD, path, target, bytes);
}
ALSO(__readlink_chk, readlink);

HOOK(ssize_t, getxattr, const char *path, const char *name, void *value, size_t bytes)
{
    char buffer[PATH_MAX];
    return syscall(SYS_getxattr, redirect(path, buffer), name, value, bytes);
}

HOOK(ssize_t, lgetxattr, const char *path, const char *name, void *value, size_t bytes)
{
    char buffer[PATH_MAX];
    return syscall(SYS_lgetxattr, redirect(path, buffer), name, value, bytes);
}

HOOK(int, ioctl, int fd, unsigned long request, ...)
{
    struct device_file file;
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if ((_IOC_TYPE(request) == KFD_TYPE || _IOC_TYPE(request) == DRM_TYPE) && device_identify(fd, &file)) {
        int saved_errno = errno;
        int result = device_ioctl(&file, request, argument);
        errno = saved_errno;
        return with_errno(result);
    }
    return (int)syscall(SYS_ioctl, fd, request, argument);
}

HOOK(void *, mmap, void *address, size_t bytes, int protection, int flags, int fd, off_t offset)
{
    struct device_file file;
    if (!(flags & MAP_ANONYMOUS) && joined_process() && device_identify(fd, &file)) {
        return device_mmap(&file, address, bytes, flags, (u64)offset);
    }
    return kernel_mmap(address, bytes, protection, flags, fd, (u64)offset);
}
ALSO(mmap64, mmap);

/* The books first: once the memory is unmapped, another thread may get the same address. */
HOOK(int, munmap, void *address, size_t bytes)
{
    if ((uintptr_t)address % PAGE_BYTES == 0) {
        svm_unmapped((uintptr_t)address, bytes);
    }
    return (int)syscall(SYS_munmap, address, bytes);
}
