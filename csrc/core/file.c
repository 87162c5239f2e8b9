#include "file.h"

enum { SET_PROCESS_LOCK = 6, GET_FILE_LOCK = 36, SET_FILE_LOCK = 37, DUPLICATE_CLOSE_ON_EXEC = 1030 };
enum { OVERLAYFS_MAGIC = 0x794c7630, FUSE_MAGIC = 0x65735546 };

struct range_lock {
    int16_t kind, whence;
    uint64_t start, length;
    int32_t pid;
};

const char *vgpu_error_text(int error)
{
    switch (error) {
    case VGPU_ERROR_FOREIGN:
        return "it is not a file that vgpu wrote";
    case VGPU_ERROR_NEWER:
        return "a newer vgpu wrote it";
    case VGPU_ERROR_DAMAGED:
        return "it is truncated or damaged";
    case VGPU_ERROR_REPLACED:
        return "it was deleted or replaced while in use";
    case VGPU_ERROR_NO_SLOT:
        return "4096 processes are using it already";
    case VGPU_ERROR_NO_COLUMN:
        return "it has 128 GPUs already";
    case VGPU_ERROR_BUSY:
        return "another process keeps it locked";
    case -ERR_PERM:
    case -ERR_ACCES:
        return "permission denied";
    case -ERR_NOENT:
    case -ERR_NOTDIR:
        return "no such file or folder";
    case -ERR_NOMEM:
        return "out of memory";
    case -ERR_ISDIR:
        return "it is a folder";
    case -ERR_MFILE:
        return "too many open files";
    case -ERR_FBIG:
        return "the file size limit (ulimit -f) is too low";
    case -ERR_NOSPC:
        return "its file system is full";
    case -ERR_ROFS:
        return "its file system is read-only";
    case -ERR_NAMETOOLONG:
        return "the path is too long";
    case -ERR_NOLCK:
        return "its file system has no locks";
    case -ERR_LOOP:
        return "it is a symbolic link";
    default:
        return "its file system does not support shared mappings and locks";
    }
}

static int set_lock(int fd, int command, enum vgpu_lock_kind kind, uint64_t start, uint64_t length)
{
    struct range_lock lock = {.kind = (int16_t)kind, .start = start, .length = length};
    int result = (int)sys_call(NR_FCNTL, fd, command, (long)&lock, 0);
    return result == -ERR_AGAIN || result == -ERR_ACCES ? VGPU_ERROR_BUSY : result;
}

int vgpu_file_lock(int fd, enum vgpu_lock_kind kind, uint64_t start, uint64_t length)
{
    return set_lock(fd, SET_FILE_LOCK, kind, start, length);
}

int vgpu_file_lock_for_process(int fd, enum vgpu_lock_kind kind, uint64_t start)
{
    return set_lock(fd, SET_PROCESS_LOCK, kind, start, 1);
}

int vgpu_file_is_locked(int fd, uint64_t start, uint64_t length)
{
    struct range_lock lock = {.kind = VGPU_LOCK_EXCLUSIVE, .start = start, .length = length};
    int result = (int)sys_call(NR_FCNTL, fd, GET_FILE_LOCK, (long)&lock, 0);
    return result < 0 ? result : lock.kind != VGPU_LOCK_NONE;
}

int vgpu_file_move_aside(int fd)
{
    /* Shells hand out numbers from 10 upwards and from 255 downwards. Past 63 the kernel must grow the table, which
     * takes milliseconds in a threaded process. */
    int moved = (int)sys_call(NR_FCNTL, fd, DUPLICATE_CLOSE_ON_EXEC, 50, 0);
    if (moved < 0)
        return fd;
    sys_close(fd);
    return moved;
}

bool vgpu_file_mapping_keeps_locks(int fd)
{
    long file_system[15] = {0};
    sys_call(NR_FSTATFS, fd, (long)file_system, 0, 0);
    /* FUSE in passthrough mode does the same. */
    return file_system[0] != OVERLAYFS_MAGIC && file_system[0] != FUSE_MAGIC;
}

/* Writing past RLIMIT_FSIZE would kill the host with SIGXFSZ. */
static bool may_reach(uint64_t end)
{
    uint64_t limit_bytes[2] = {UINT64_MAX, UINT64_MAX};
    sys_call(NR_GETRLIMIT, 1, (long)limit_bytes, 0, 0);
    return end <= limit_bytes[0];
}

int vgpu_file_back(int fd, uint64_t start, uint64_t length)
{
    if (!may_reach(start + length))
        return -ERR_FBIG;
    int result;
    do
        result = (int)sys_call(NR_FALLOCATE, fd, 0, (long)start, (long)length);
    while (result == -ERR_INTR);
    if (result != -ERR_OPNOTSUPP)
        return result;
    /* Every part of the formats ends in a byte that is always zero. ftruncate could shrink the file in a race. */
    return vgpu_file_write(fd, "", 1, start + length - 1);
}

int vgpu_file_wipe_from(int fd, uint64_t start)
{
    struct sys_stat status;
    int result = sys_fstat(fd, &status);
    if (result < 0 || status.size_bytes <= start)
        return result;
    /* A hole is safer than a shorter file for anyone who still has it mapped. */
    result = (int)sys_call(NR_FALLOCATE, fd, 3 /* punch, keep size */, (long)start, (long)(status.size_bytes - start));
    return result < 0 ? (int)sys_call(NR_FTRUNCATE, fd, (long)start, 0, 0) : 0;
}

int vgpu_file_read(int fd, void *buffer, size_t bytes, uint64_t offset)
{
    long done = sys_call(NR_PREAD, fd, (long)buffer, (long)bytes, (long)offset);
    if (done < 0)
        return (int)done;
    return (size_t)done == bytes ? 0 : VGPU_ERROR_DAMAGED;
}

int vgpu_file_write(int fd, const void *buffer, size_t bytes, uint64_t offset)
{
    if (!may_reach(offset + bytes))
        return -ERR_FBIG;
    long done = sys_call(NR_PWRITE, fd, (long)buffer, (long)bytes, (long)offset);
    if (done < 0)
        return (int)done;
    return (size_t)done == bytes ? 0 : -ERR_NOSPC;
}

int64_t vgpu_file_read_head(int fd, void *head, size_t bytes, uint64_t offset, uint64_t magic, uint32_t version)
{
    struct sys_stat status;
    int result = sys_fstat(fd, &status);
    if (result < 0)
        return result;
    if ((status.mode & 0170000) != 0100000)
        return VGPU_ERROR_FOREIGN;

    struct __attribute__((may_alias)) stamp {
        uint64_t magic;
        uint32_t version;
    } *found = head;
    found->magic = magic;
    found->version = version;
    result = vgpu_file_read(fd, head, bytes, offset);
    if (found->magic != magic)
        return VGPU_ERROR_FOREIGN;
    if (found->version != version)
        return found->version > version ? VGPU_ERROR_NEWER : VGPU_ERROR_DAMAGED;
    return result < 0 ? result : (int64_t)status.size_bytes;
}

uint64_t vgpu_namespace_inode(const char *path)
{
    struct sys_stat status = {0};
    sys_call(NR_STAT, (long)path, (long)&status, 0, 0);
    return status.inode;
}
