/* Timed loops, linked into the tests' client. Each returns the nanoseconds that all its rounds took. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <spawn.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

typedef uint64_t word;

static word now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (word)now.tv_sec * 1000000000 + (word)now.tv_nsec;
}

/* A failed call would be quick, and must not pass for a result. */
static void must(int status)
{
    if (status)
        abort();
}

word time_pairs(word rounds, int (*allocate)(word *, word, word), int (*release)(word, word), word bytes, word extra)
{
    word start_ns = now_ns();
    for (word i = 0, block; i < rounds; i++) {
        must(allocate(&block, bytes, extra));
        must(release(block, extra));
    }
    return now_ns() - start_ns;
}

/* All the allocations first, so that the shim's table is as large as `rounds`. */
word time_many(word rounds, int (*allocate)(word *, word, word), int (*release)(word, word), word bytes, word extra)
{
    word *blocks = calloc(rounds, sizeof *blocks), start_ns = now_ns();
    for (word i = 0; i < rounds; i++)
        must(allocate(&blocks[i], bytes, extra));
    for (word i = 0; i < rounds; i++)
        must(release(blocks[i], extra));
    word spent_ns = now_ns() - start_ns;
    free(blocks);
    return spent_ns;
}

word time_calls(word rounds, int (*function)(word, ...), const word *a)
{
    word start_ns = now_ns();
    for (word i = 0; i < rounds; i++)
        must(function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]));
    return now_ns() - start_ns;
}

/* `environment` is strings one after another, ending in an empty one. */
word time_starts(word rounds, char *program, char *environment)
{
    char *variables[64] = {0}, *arguments[] = {program, NULL};
    for (int i = 0; *environment && i < 63; i++)
        for (variables[i] = environment; *environment++;)
            continue;
    word start_ns = now_ns();
    for (word i = 0; i < rounds; i++) {
        pid_t child;
        int status;
        must(posix_spawn(&child, program, NULL, NULL, arguments, variables));
        must(waitpid(child, &status, 0) != child || status);
    }
    return now_ns() - start_ns;
}

/* Idle processes that each hold memory, by `allocate`, until this one ends. */
int add_siblings(word count, int (*allocate)(word *, word, word), word extra)
{
    int ready[2];
    must(pipe(ready));
    for (word i = 0, block; i < count; i++) {
        char status = 1;
        if (fork() == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            status = (char)allocate(&block, 4096, extra);
            close(0);
            for (must(write(ready[1], &status, 1) != 1);;)
                pause();
        }
        must(read(ready[0], &status, 1) != 1 || status);
    }
    close(ready[0]);
    close(ready[1]);
    return 0;
}

/* Whether a function's address lies in the library that should define it. */
int is_in_library(void *function, const char *path)
{
    Dl_info found, wanted;
    void *library = dlopen(path, RTLD_NOW);
    return dladdr(function, &found) && dladdr(dlsym(library, "hipInit"), &wanted) &&
           found.dli_fbase == wanted.dli_fbase;
}
