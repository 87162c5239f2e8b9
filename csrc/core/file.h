/* What the grant and the ledger need of a file: locks, backed storage, whole reads and writes. */
#ifndef VGPU_FILE_H
#define VGPU_FILE_H

#include "sys.h"

/* Functions of csrc/core that return int give 0 or more, a negative errno, or one of these. */
enum vgpu_error {
    VGPU_ERROR_FOREIGN = -5001,
    VGPU_ERROR_NEWER = -5002,
    VGPU_ERROR_DAMAGED = -5003,
    VGPU_ERROR_REPLACED = -5004,
    VGPU_ERROR_NO_SLOT = -5005,
    VGPU_ERROR_NO_COLUMN = -5006,
    VGPU_ERROR_BUSY = -5007,
};

const char *vgpu_error_text(int error);

enum vgpu_lock_kind { VGPU_LOCK_SHARED, VGPU_LOCK_EXCLUSIVE, VGPU_LOCK_NONE };

/* Never waits: a conflict gives VGPU_ERROR_BUSY. A `length` of 0 reaches to the end. The lock belongs to the open
 * file, so it lasts as long as any descriptor or mapping of it. */
int vgpu_file_lock(int fd, enum vgpu_lock_kind kind, uint64_t start, uint64_t length);

/* A lock on one byte that belongs to the process: fork does not copy it, and closing any descriptor of the file ends
 * it.
 */
int vgpu_file_lock_for_process(int fd, enum vgpu_lock_kind kind, uint64_t start);

/* 1 if someone else has a lock on the range, 0 if nobody has. */
int vgpu_file_is_locked(int fd, uint64_t start, uint64_t length);

/* False on overlayfs, where a mapping refers to the file underneath instead. */
bool vgpu_file_mapping_keeps_locks(int fd);

/* Renumbers a descriptor that will stay open, away from the low numbers that programs assume are theirs. */
int vgpu_file_move_aside(int fd);

/* Gives a range storage, so that touching it through a mapping cannot raise SIGBUS on a full file system. */
int vgpu_file_back(int fd, uint64_t start, uint64_t length);

/* Returns all storage from `start` on; it reads as zeros afterwards. */
int vgpu_file_wipe_from(int fd, uint64_t start);

/* A short read gives VGPU_ERROR_DAMAGED. */
int vgpu_file_read(int fd, void *buffer, size_t bytes, uint64_t offset);
int vgpu_file_write(int fd, const void *buffer, size_t bytes, uint64_t offset);

/* Reads the head of a regular file that starts with this magic number and a version that we know. Returns the
 * size of the file. */
int64_t vgpu_file_read_head(int fd, void *head, size_t bytes, uint64_t offset, uint64_t magic, uint32_t version);

/* The inode behind a link in /proc/self/ns, or 0 without /proc. */
uint64_t vgpu_namespace_inode(const char *path);

#endif
