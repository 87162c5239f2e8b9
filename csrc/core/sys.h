/* Raw x86-64 Linux system calls. Each returns its result or a negative errno, and leaves the host's errno alone. */
#ifndef VGPU_SYS_H
#define VGPU_SYS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if !defined(__x86_64__) || !defined(__linux__)
#error "vgpu builds only for Linux on x86-64"
#endif

/* For what every process writes as it starts: kept in the one page that the loader has written already. */
#define STARTUP_STATE __attribute__((section(".data")))

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define KIB (UINT64_C(1) << 10)
#define MIB (UINT64_C(1) << 20)
#define PAGE_BYTES UINT64_C(4096)
#define PATH_BYTES 4096
#define MILLISECOND_NS UINT64_C(1000000)
#define SECOND_NS (1000 * MILLISECOND_NS)

/* The names differ from libc's so that this header can stand beside libc's in the Python binding.
 * Use only calls in systemd's @system-service, which lacks mincore: a hardened service is killed for any other. */
enum {
    NR_READ = 0,
    NR_WRITE = 1,
    NR_OPEN = 2,
    NR_CLOSE = 3,
    NR_STAT = 4,
    NR_FSTAT = 5,
    NR_LSTAT = 6,
    NR_POLL = 7,
    NR_MMAP = 9,
    NR_MUNMAP = 11,
    NR_SIGPROCMASK = 14,
    NR_PREAD = 17,
    NR_PWRITE = 18,
    NR_SCHED_YIELD = 24,
    NR_MSYNC = 26,
    NR_MADVISE = 28,
    NR_NANOSLEEP = 35,
    NR_GETPID = 39,
    NR_SOCKET = 41,
    NR_CONNECT = 42,
    NR_EXECVE = 59,
    NR_FCNTL = 72,
    NR_FTRUNCATE = 77,
    NR_GETCWD = 79,
    NR_READLINK = 89,
    NR_FCHMOD = 91,
    NR_GETRLIMIT = 97,
    NR_GETEUID = 107,
    NR_SIGPENDING = 127,
    NR_SIGTIMEDWAIT = 128,
    NR_FSTATFS = 138,
    NR_PRCTL = 157,
    NR_FUTEX = 202,
    NR_GETDENTS64 = 217,
    NR_CLOCK_GETTIME = 228,
    NR_FALLOCATE = 285,
};

enum {
    ERR_PERM = 1,
    ERR_NOENT = 2,
    ERR_INTR = 4,
    ERR_AGAIN = 11,
    ERR_NOMEM = 12,
    ERR_ACCES = 13,
    ERR_FAULT = 14,
    ERR_BUSY = 16,
    ERR_EXIST = 17,
    ERR_NOTDIR = 20,
    ERR_ISDIR = 21,
    ERR_INVAL = 22,
    ERR_MFILE = 24,
    ERR_FBIG = 27,
    ERR_NOSPC = 28,
    ERR_ROFS = 30,
    ERR_PIPE = 32,
    ERR_NAMETOOLONG = 36,
    ERR_NOLCK = 37,
    ERR_LOOP = 40,
    ERR_OPNOTSUPP = 95,
};

enum {
    OPEN_READ = 0,
    OPEN_READ_WRITE = 2,
    OPEN_CREATE_NEW = 0100 | 0200,
    OPEN_NO_FOLLOW = 0400000,
    OPEN_CLOSE_ON_EXEC = 02000000,
    OPEN_PATH_ONLY = 010000000,
    OPEN_QUIETLY = OPEN_CLOSE_ON_EXEC | 04000 | 0400, /* a FIFO must not block, nor a terminal attach */
};

enum { MAP_FOR_READ = 1, MAP_FOR_READ_WRITE = 3 };
enum { ADVISE_DONT_FORK = 10, ADVISE_WIPE_ON_FORK = 18 };

struct sys_time {
    uint64_t seconds, nanoseconds;
};

struct sys_stat {
    uint64_t device, inode, links;
    uint32_t mode, uid, gid, padding;
    uint64_t special_device, size_bytes, block_bytes, blocks;
    struct sys_time accessed, modified, changed;
    uint64_t reserved[3];
};

static inline long sys_call6(long number, long a, long b, long c, long d, long e, long f)
{
    register long r10 __asm__("r10") = d;
    register long r8 __asm__("r8") = e;
    register long r9 __asm__("r9") = f;
    long result;
    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "a"(number), "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return result;
}

static inline long sys_call(long number, long a, long b, long c, long d)
{
    return sys_call6(number, a, b, c, d, 0, 0);
}

static inline int sys_open(const char *path, int flags)
{
    return (int)sys_call(NR_OPEN, (long)path, flags | OPEN_QUIETLY, 0600, 0);
}

static inline void sys_close(int fd)
{
    sys_call(NR_CLOSE, fd, 0, 0, 0);
}

static inline int sys_fstat(int fd, struct sys_stat *status)
{
    *status = (struct sys_stat){0};
    return (int)sys_call(NR_FSTAT, fd, (long)status, 0, 0);
}

/* These three return NULL on failure. */
static inline void *sys_map_file_from(int fd, uint64_t offset, size_t bytes, int access)
{
    long address = sys_call6(NR_MMAP, 0, (long)bytes, access, 0x01 /* MAP_SHARED */, fd, (long)offset);
    return address < 0 ? NULL : (void *)address;
}

static inline void *sys_map_file(int fd, size_t bytes, int access)
{
    return sys_map_file_from(fd, 0, bytes, access);
}

static inline void *sys_map_zeros(size_t bytes)
{
    long address = sys_call6(NR_MMAP, 0, (long)bytes, MAP_FOR_READ_WRITE, 0x22 /* private, anonymous */, -1, 0);
    return address < 0 ? NULL : (void *)address;
}

static inline void sys_unmap(const void *address, size_t bytes)
{
    sys_call(NR_MUNMAP, (long)address, (long)bytes, 0, 0);
}

/* An asynchronous msync does nothing but check the range. */
static inline bool sys_is_mapped(uintptr_t address)
{
    return sys_call(NR_MSYNC, (long)(address & ~(PAGE_BYTES - 1)), 1, 1 /* MS_ASYNC */, 0) != -ERR_NOMEM;
}

/* The kernel adds 0 to the word there, and fails where a write of ours would crash. It wakes nobody. */
static inline bool sys_is_writable(uintptr_t address)
{
    enum { WAKE_OP_IN_PROCESS = 5 | 128, ADD_ZERO = 1 << 28 };
    uint32_t unused = 0;
    long word = (long)(address & ~(sizeof unused - 1));
    return sys_call6(NR_FUTEX, (long)&unused, WAKE_OP_IN_PROCESS, 0, 0, word, ADD_ZERO) != -ERR_FAULT;
}

static inline int sys_advise(void *address, size_t bytes, int advice)
{
    return (int)sys_call(NR_MADVISE, (long)address, (long)bytes, advice, 0);
}

enum sys_clock { WALL_CLOCK = 0, SINCE_BOOT_CLOCK = 7 };

static inline uint64_t sys_clock_ns(enum sys_clock clock)
{
    struct sys_time now = {0};
    sys_call(NR_CLOCK_GETTIME, clock, (long)&now, 0, 0);
    return now.seconds * 1000 * MILLISECOND_NS + now.nanoseconds;
}

/* Wall time: unlike the monotonic clocks, it is the same in every time namespace. */
static inline uint64_t sys_now_ns(void)
{
    return sys_clock_ns(WALL_CLOCK);
}

static inline uint32_t sys_pid(void)
{
    return (uint32_t)sys_call(NR_GETPID, 0, 0, 0, 0);
}

static inline void sys_sleep_ns(uint64_t nanoseconds)
{
    struct sys_time span = {0, nanoseconds};
    sys_call(NR_NANOSLEEP, (long)&span, 0, 0, 0);
}

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t add_or_most(uint64_t a, uint64_t b)
{
    return a + min_u64(b, UINT64_MAX - a);
}

static inline uint64_t subtract_or_zero(uint64_t a, uint64_t b)
{
    return a > b ? a - b : 0;
}

#endif
