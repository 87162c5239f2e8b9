/* The hooks that describe a file. They show the machine's nodes as devices, and its sys/ as sysfs. */
#include "hook.h"

#include <sys/statfs.h>
#include <sys/sysmacros.h>

#define SYSFS_TYPE 0x62656572
#ifndef SYS_statx
#define SYS_statx 332
#endif

struct statx_head {
    u32 before_mode[7];
    u16 mode;
    u64 inode, bytes, blocks, before_device[9];
    u32 device_major, device_minor;
};

static int show_as_device(long result, struct stat *status)
{
    dev_t device = result == 0 ? device_number(status->st_mode, (u64)status->st_size) : 0;
    if (device) {
        status->st_mode = S_IFCHR | (status->st_mode & ACCESSPERMS);
        status->st_rdev = device;
        status->st_size = 0;
    }
    return (int)result;
}

static int stat_path(int folder_fd, const char *path, struct stat *status, int flags)
{
    char buffer[PATH_MAX];
    return show_as_device(syscall(SYS_newfstatat, folder_fd, redirect_at(folder_fd, path, buffer), status, flags),
                          status);
}

HOOK(int, fstatat, int folder_fd, const char *path, struct stat *status, int flags)
{
    return stat_path(folder_fd, path, status, flags);
}
ALSO(fstatat64, fstatat);

HOOK(int, stat, const char *path, struct stat *status)
{
    return stat_path(AT_FDCWD, path, status, 0);
}
ALSO(stat64, stat);

HOOK(int, lstat, const char *path, struct stat *status)
{
    return stat_path(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
ALSO(lstat64, lstat);

HOOK(int, fstat, int fd, struct stat *status)
{
    return show_as_device(kernel_fstat(fd, status), status);
}
ALSO(fstat64, fstat);

/* Programs built against glibc before 2.33 call these. A 64-bit system has only one `version`. */
HOOK(int, __fxstatat, int version, int folder_fd, const char *path, struct stat *status, int flags)
{
    (void)version;
    return stat_path(folder_fd, path, status, flags);
}
ALSO(__fxstatat64, __fxstatat);

HOOK(int, __xstat, int version, const char *path, struct stat *status)
{
    (void)version;
    return stat_path(AT_FDCWD, path, status, 0);
}
ALSO(__xstat64, __xstat);

HOOK(int, __lxstat, int version, const char *path, struct stat *status)
{
    (void)version;
    return stat_path(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
ALSO(__lxstat64, __lxstat);

HOOK(int, __fxstat, int version, int fd, struct stat *status)
{
    (void)version;
    return show_as_device(kernel_fstat(fd, status), status);
}
ALSO(__fxstat64, __fxstat);

HOOK(int, statx, int folder_fd, const char *path, int flags, unsigned wanted, struct statx_head *status)
{
    char buffer[PATH_MAX];
    int result = (int)syscall(SYS_statx, folder_fd, redirect_at(folder_fd, path, buffer), flags, wanted, status);
    dev_t device = result == 0 ? device_number(status->mode, status->bytes) : 0;
    if (device) {
        status->mode = S_IFCHR | (status->mode & ACCESSPERMS);
        status->device_major = major(device);
        status->device_minor = minor(device);
        status->bytes = 0;
    }
    return result;
}

/* udev's library accepts a device's folder only on sysfs. */
HOOK(int, fstatfs, int fd, struct statfs *status)
{
    int result = (int)syscall(SYS_fstatfs, fd, status);
    if (result == 0 && is_in_simulated_sysfs(fd)) {
        status->f_type = SYSFS_TYPE;
    }
    return result;
}
ALSO(fstatfs64, fstatfs);
