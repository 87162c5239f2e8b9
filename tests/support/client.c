/* The tests' one GPU program. It needs no ROCm headers: it finds every function by name.
 *
 * With arguments, each is a command and the replies go to stdout:
 *     client 'call hipMalloc o8 0x100000' 'call hipMemGetInfo o8 o8'
 * Without, stdin is a socket that carries one command, and then one reply, a line.
 *
 *     call F ARG...                  result, errno, then each buffer in hex. ARG is a number,
 *                                    oN (N zero bytes) or bHEX (these bytes); F a name or an address
 *     symbol F                       its address
 *     fill F EXTRA FIRST LAST MOST   F(&p, size, EXTRA) until refused, halving size from FIRST to LAST,
 *                                    for MOST blocks at most: blocks, bytes, last error
 *     release F EXTRA                F(p, EXTRA) for each block that fill or churn kept: failures
 *     churn F G EXTRA SEED MAX N     N random steps of F and G, or until the next command arrives:
 *                                    grants, refusals, other errors, longest call in microseconds
 *     threads N COMMAND              COMMAND in N new threads at once; replies joined by |
 *     barrier PATH N COMMAND         COMMAND, once N callers wait on the file PATH
 *     fork                           the child's PID; it serves the socket sent with the command
 *     exec                           start again in the same process
 *     closefds                       close every descriptor above 2
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { MAX_WORDS = 32, MAX_THREADS = 256, CHURN_BLOCKS = 16, OUT_OF_MEMORY = 2, PAGE_BYTES = 4096 };

typedef uint64_t word;
#define EIGHT(w, i) w[i], w[i + 1], w[i + 2], w[i + 3], w[i + 4], w[i + 5], w[i + 6], w[i + 7]
typedef word (*any_function)(word, ...);
typedef int (*allocator)(word *block, word size_bytes, word extra);
typedef int (*releaser)(word block, word extra);

static const struct {
    const char *prefix, *library;
} LIBRARIES[] = {
    {"hiprtc", "libhiprtc.so"},   {"hip", "libamdhip64.so"},   {"hsa_", "libhsa-runtime64.so"},
    {"rsmi_", "librocm_smi64.so"}, {"amdsmi_", "libamd_smi.so"}, {"amdgpu_", "libdrm_amdgpu.so"},
    {"drm", "libdrm.so"},
};

static char **own_argv;
static int received_fd = -1;
static pthread_mutex_t kept_lock = PTHREAD_MUTEX_INITIALIZER;
static word *kept;
static size_t kept_count, kept_room;

static void run(char *line, FILE *reply);

static void *find_function(const char *name)
{
    if (name[0] >= '0' && name[0] <= '9')
        return (void *)strtoull(name, NULL, 0);
    for (size_t i = 0; i < sizeof LIBRARIES / sizeof *LIBRARIES; i++) {
        if (strncmp(name, LIBRARIES[i].prefix, strlen(LIBRARIES[i].prefix)) != 0)
            continue;
        /* A distribution's runtime package has only the numbered name. */
        void *library = dlopen(LIBRARIES[i].library, RTLD_NOW);
        for (int major = 30; !library && major > 0; major--) {
            char numbered[64];
            snprintf(numbered, sizeof numbered, "%s.%d", LIBRARIES[i].library, major);
            library = dlopen(numbered, RTLD_NOW);
        }
        if (!library)
            fprintf(stderr, "client: %s\n", dlopen(LIBRARIES[i].library, RTLD_NOW) ? "" : dlerror());
        else if (dlsym(library, name))
            return dlsym(library, name);
    }
    return dlsym(RTLD_DEFAULT, name);
}

static char *next_token(char **rest)
{
    char *token = strsep(rest, " ");
    if (!token) {
        fputs("client: the command has too few arguments\n", stderr);
        exit(2);
    }
    return token;
}

static word next_number(char **rest)
{
    return strtoull(next_token(rest), NULL, 0);
}

static void *next_function(char **rest, FILE *reply)
{
    const char *name = next_token(rest);
    void *function = find_function(name);
    if (!function)
        fprintf(reply, "missing %s ", name);
    return function;
}

/* The callback for hsa_iterate_agents and its kin: list[0] counts the handles that follow it. */
int collect_handle(word handle, word *list)
{
    list[++list[0]] = handle;
    return 0;
}

/* VRAM with no runtime. These go through libdrm, since the shim wraps only ROCm's own ioctl calls. */
static int kfd_ioctl(word fd_and_gpu, unsigned long request, void *arguments)
{
    static int (*drm_ioctl)(int, unsigned long, void *);
    if (!drm_ioctl)
        drm_ioctl = find_function("drmIoctl");
    if (drm_ioctl((int)(fd_and_gpu >> 32), request, arguments) == 0)
        return 0;
    return errno == ENOMEM ? OUT_OF_MEMORY : 1000 + errno;
}

int kfd_allocate(word *handle, word size_bytes, word fd_and_gpu)
{
    struct {
        word address, size_bytes, handle, mmap_offset;
        uint32_t gpu_id, flags;
    } arguments = {.size_bytes = size_bytes, .gpu_id = (uint32_t)fd_and_gpu, .flags = 0xf0000001};
    int error = kfd_ioctl(fd_and_gpu, 0xc0284b16, &arguments);
    *handle = arguments.handle;
    return error;
}

int kfd_free(word handle, word fd_and_gpu)
{
    return kfd_ioctl(fd_and_gpu, 0x40084b17, &handle);
}

static void keep(word block)
{
    pthread_mutex_lock(&kept_lock);
    if (kept_count == kept_room) {
        kept_room = kept_room * 2 + 64;
        kept = realloc(kept, kept_room * sizeof *kept);
    }
    kept[kept_count++] = block;
    pthread_mutex_unlock(&kept_lock);
}

static int hex_digit(char digit)
{
    return digit <= '9' ? digit - '0' : digit - 'a' + 10;
}

static void do_call(char *rest, FILE *reply)
{
    any_function function = next_function(&rest, reply);
    word words[MAX_WORDS] = {0};
    unsigned char *buffers[MAX_WORDS] = {0};
    size_t sizes[MAX_WORDS];
    if (!function)
        return;
    for (int i = 0; rest && i < MAX_WORDS; i++) {
        const char *token = next_token(&rest);
        if (token[0] != 'o' && token[0] != 'b') {
            words[i] = strtoull(token, NULL, 0);
            continue;
        }
        sizes[i] = token[0] == 'o' ? strtoull(token + 1, NULL, 0) : strlen(token + 1) / 2;
        buffers[i] = calloc(sizes[i] + 1, 1);
        for (size_t at = 0; token[0] == 'b' && at < sizes[i]; at++)
            buffers[i][at] = hex_digit(token[1 + 2 * at]) << 4 | hex_digit(token[2 + 2 * at]);
        words[i] = (word)buffers[i];
    }
    errno = 0;
    /* The caller cleans the stack, so a function may be given more words than it takes. */
    word result = function(EIGHT(words, 0), EIGHT(words, 8), EIGHT(words, 16), EIGHT(words, 24));
    fprintf(reply, "%lu %d", result, errno);
    for (int i = 0; i < MAX_WORDS; i++) {
        if (!buffers[i])
            continue;
        fputs(" b", reply);
        for (size_t at = 0; at < sizes[i]; at++)
            fprintf(reply, "%02x", buffers[i][at]);
        free(buffers[i]);
    }
}

static void do_symbol(char *rest, FILE *reply)
{
    fprintf(reply, "%lu", (word)find_function(next_token(&rest)));
}

static void do_fill(char *rest, FILE *reply)
{
    allocator allocate = next_function(&rest, reply);
    word extra = next_number(&rest), size_bytes = next_number(&rest), last_bytes = next_number(&rest);
    word most = next_number(&rest), blocks = 0, total_bytes = 0;
    int error = 0;
    while (allocate && size_bytes >= last_bytes && blocks < most) {
        word block = 0;
        error = allocate(&block, size_bytes, extra);
        if (error) {
            size_bytes /= 2;
            continue;
        }
        keep(block);
        blocks++;
        total_bytes += size_bytes;
    }
    fprintf(reply, "%lu %lu %d", blocks, total_bytes, error);
}

static void do_release(char *rest, FILE *reply)
{
    releaser release = next_function(&rest, reply);
    word extra = next_number(&rest), failures = 0;
    pthread_mutex_lock(&kept_lock);
    while (release && kept_count)
        failures += release(kept[--kept_count], extra) != 0;
    pthread_mutex_unlock(&kept_lock);
    fprintf(reply, "%lu", failures);
}

static word now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static int command_waits(void)
{
    struct pollfd input = {.fd = 0, .events = POLLIN};
    return !own_argv[1] && poll(&input, 1, 0) > 0;
}

static void do_churn(char *rest, FILE *reply)
{
    allocator allocate = next_function(&rest, reply);
    releaser release = next_function(&rest, reply);
    static unsigned callers;
    word extra = next_number(&rest);
    unsigned seed = next_number(&rest) + 7919 * __atomic_fetch_add(&callers, 1, __ATOMIC_RELAXED);
    word max_pages = next_number(&rest) / PAGE_BYTES, steps = next_number(&rest);
    word blocks[CHURN_BLOCKS] = {0}, grants = 0, refusals = 0, errors = 0, longest_us = 0;
    for (word step = 0; allocate && release && step < steps; step++) {
        if (step % 16 == 15 && command_waits())
            break;
        word *block = &blocks[rand_r(&seed) % CHURN_BLOCKS], start_us = now_us();
        if (*block) {
            errors += release(*block, extra) != 0;
            *block = 0;
        } else {
            int error = allocate(block, (1 + rand_r(&seed) % max_pages) * PAGE_BYTES, extra);
            *(error == 0 ? &grants : error == OUT_OF_MEMORY ? &refusals : &errors) += 1;
            *block = error ? 0 : *block;
        }
        word took_us = now_us() - start_us;
        longest_us = took_us > longest_us ? took_us : longest_us;
    }
    for (int i = 0; i < CHURN_BLOCKS; i++)
        if (blocks[i])
            keep(blocks[i]);
    fprintf(reply, "%lu %lu %lu %lu", grants, refusals, errors, longest_us);
}

struct job {
    pthread_t thread;
    pthread_barrier_t *start;
    char *line, *answer;
};

static char *answer(char *line)
{
    char *text;
    size_t length;
    FILE *reply = open_memstream(&text, &length);
    run(line, reply);
    fclose(reply);
    return text;
}

static void *run_job(void *argument)
{
    struct job *job = argument;
    pthread_barrier_wait(job->start);
    job->answer = answer(job->line);
    return NULL;
}

static void do_threads(char *rest, FILE *reply)
{
    struct job jobs[MAX_THREADS];
    pthread_barrier_t start;
    word count = next_number(&rest);
    count = count < MAX_THREADS ? count : MAX_THREADS;
    pthread_barrier_init(&start, NULL, count);
    for (word i = 0; i < count; i++) {
        jobs[i] = (struct job){.start = &start, .line = strdup(rest)};
        if (pthread_create(&jobs[i].thread, NULL, run_job, &jobs[i]) != 0)
            abort();
    }
    for (word i = 0; i < count; i++) {
        pthread_join(jobs[i].thread, NULL);
        fprintf(reply, "%s%s", i ? "|" : "", jobs[i].answer);
        free(jobs[i].line);
        free(jobs[i].answer);
    }
}

static void do_barrier(char *rest, FILE *reply)
{
    int fd = open(next_token(&rest), O_RDWR | O_CREAT, 0666);
    uint32_t count = next_number(&rest);
    if (fd < 0 || ftruncate(fd, PAGE_BYTES) != 0) {
        fprintf(reply, "missing barrier file: %m");
        return;
    }
    uint32_t *arrivals = mmap(NULL, PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    uint32_t seen = __atomic_add_fetch(arrivals, 1, __ATOMIC_SEQ_CST);
    uint32_t full = (seen + count - 1) / count * count;
    if (seen == full)
        syscall(SYS_futex, arrivals, FUTEX_WAKE, INT_MAX, NULL);
    for (; seen < full; seen = __atomic_load_n(arrivals, __ATOMIC_SEQ_CST))
        syscall(SYS_futex, arrivals, FUTEX_WAIT, seen, NULL);
    run(rest, reply);
    munmap(arrivals, PAGE_BYTES);
}

static void do_fork(char *rest, FILE *reply)
{
    (void)rest;
    pid_t child = fork();
    if (child == 0)
        dup2(received_fd, 0);
    close(received_fd);
    fprintf(reply, "%d", child);
}

static void do_exec(char *rest, FILE *reply)
{
    (void)rest;
    execv("/proc/self/exe", own_argv);
    fprintf(reply, "missing program: %m");
}

static void do_closefds(char *rest, FILE *reply)
{
    int closed = 0;
    (void)rest;
    for (int fd = 3; fd < 65536; fd++)
        closed += close(fd) == 0;
    fprintf(reply, "%d", closed);
}

static void run(char *line, FILE *reply)
{
    static const struct {
        const char *name;
        void (*act)(char *rest, FILE *reply);
    } verbs[] = {
        {"call", do_call},   {"symbol", do_symbol},   {"fill", do_fill},       {"release", do_release},
        {"churn", do_churn}, {"threads", do_threads}, {"barrier", do_barrier}, {"fork", do_fork},
        {"exec", do_exec},   {"closefds", do_closefds},
    };
    const char *verb = next_token(&line);
    for (size_t i = 0; i < sizeof verbs / sizeof *verbs; i++)
        if (strcmp(verb, verbs[i].name) == 0)
            return verbs[i].act(line, reply);
    fprintf(reply, "missing verb %s", verb);
}

/* Reads no further than the newline: what follows may be meant for the program after an exec. */
static char *read_command(void)
{
    enum { STEP = 16384 };
    char *line = NULL;
    for (size_t length = 0;;) {
        line = realloc(line, length + STEP);
        ssize_t count = recv(0, line + length, STEP, MSG_PEEK);
        if (count < 0 && errno == EINTR)
            continue;
        if (count <= 0) {
            free(line);
            return NULL;
        }
        char *end = memchr(line + length, '\n', count);
        char control[CMSG_SPACE(sizeof(int))] __attribute__((aligned(8)));
        struct iovec part = {line + length, end ? end + 1 - (line + length) : count};
        struct msghdr message = {
            .msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
        length += recvmsg(0, &message, 0);
        if (CMSG_FIRSTHDR(&message))
            memcpy(&received_fd, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof(int));
        if (line[length - 1] == '\n') {
            line[length - 1] = '\0';
            return line;
        }
    }
}

int main(int argc, char **argv)
{
    own_argv = argv;
    for (int i = 1; i < argc; i++) {
        char *text = answer(argv[i]);
        dprintf(1, "%s\n", text);
        free(text);
    }
    if (argc > 1)
        return 0;
    dprintf(0, "ready\n");
    for (char *line; (line = read_command()); free(line)) {
        char *text = answer(line);
        dprintf(0, "%s\n", text);
        free(text);
    }
    return 0;
}
