/* Types, atomics and system calls that every part of the simulated driver uses. */
#ifndef VGPU_SIM_BASE_H
#define VGPU_SIM_BASE_H

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

/* Older libc headers lack these. */
#ifndef MADV_WIPEONFORK
#define MADV_WIPEONFORK 18
#endif
#ifndef F_OFD_GETLK
#define F_OFD_GETLK 36
#define F_OFD_SETLK 37
#endif

#define EXPORT __attribute__((visibility("default")))
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define PAGE_BYTES 4096ULL
#define MIB (1ULL << 20)
#define SMALL_FILE_BYTES 128 /* the most that replace_file writes */
#define NS_PER_SECOND 1000000000ULL

#define LOAD(pointer) __atomic_load_n(pointer, __ATOMIC_SEQ_CST)
#define STORE(pointer, value) __atomic_store_n(pointer, value, __ATOMIC_SEQ_CST)
#define FETCH_ADD(pointer, value) __atomic_fetch_add(pointer, value, __ATOMIC_SEQ_CST)
#define FETCH_SUB(pointer, value) __atomic_fetch_sub(pointer, value, __ATOMIC_SEQ_CST)
#define SWAP_IF(pointer, expected, value) \
    __atomic_compare_exchange_n(pointer, expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)

/* The driver's ABI carries every address as a 64-bit number. */
static inline void *pointer_to(u64 address)
{
    return (void *)(uintptr_t)address;
}

static inline u64 round_up(u64 value, u64 unit)
{
    return (value + unit - 1) / unit * unit;
}

static inline u64 smaller(u64 a, u64 b)
{
    return a < b ? a : b;
}

static inline void raise_to(u64 *highest, u64 value)
{
    u64 seen = LOAD(highest);
    while (seen < value && !SWAP_IF(highest, &seen, value)) {
    }
}

static inline bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static inline u64 now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (u64)now.tv_sec * NS_PER_SECOND + (u64)now.tv_nsec;
}

static inline struct timespec timespec_of(u64 ns)
{
    return (struct timespec){.tv_sec = (time_t)(ns / NS_PER_SECOND), .tv_nsec = (long)(ns % NS_PER_SECOND)};
}

/* This library defines open, fstat and mmap, so it reaches the kernel's by number. */
static inline int kernel_open(int folder_fd, const char *path, int flags, mode_t mode)
{
    return (int)syscall(SYS_openat, folder_fd, path, flags, mode);
}

static inline int kernel_fstat(int fd, struct stat *status)
{
    return (int)syscall(SYS_fstat, fd, status);
}

static inline void *kernel_mmap(void *address, u64 bytes, int protection, int flags, int fd, u64 offset)
{
    return pointer_to((u64)syscall(SYS_mmap, address, bytes, protection, flags, fd, offset));
}

/* base.c */
void warn(const char *format, ...) __attribute__((format(printf, 1, 2)));
bool format_path(char path[PATH_MAX], const char *format, ...) __attribute__((format(printf, 2, 3)));
int create_for_everyone(int folder_fd, const char *path, u64 bytes);
void replace_file(int folder_fd, const char *name, const char *contents, size_t bytes);
int open_contents(const char *contents, size_t bytes, int flags);
bool is_mapped(u64 address);
bool start_thread(void *(*run)(void *), const char *name);
void init_monotonic_condition(pthread_cond_t *condition);

/* Numbered items whose numbers are reused at once, as the kernel's handles are.
 * Each item starts with a u32 that belongs to the table. */
struct table {
    char *items;
    u32 item_bytes;
    u32 count;
    u32 capacity;
    u32 first_free; /* a number plus one; 0 if there is none */
    bool fixed;     /* the owner supplied the storage */
};

#define TABLE_IN_USE UINT32_MAX

void *table_add(struct table *table, u32 *number);
void *table_get(const struct table *table, u32 number);
void table_remove(struct table *table, u32 number);

#endif
