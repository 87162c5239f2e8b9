/* Stops the process, as by SIGSTOP, just before its next write to a range of memory. */
#include <signal.h>
#include <stddef.h>
#include <sys/mman.h>

static void *watched;
static size_t watched_bytes;

static void stop_then_allow(int number)
{
    signal(number, SIG_DFL);
    raise(SIGSTOP);
    mprotect(watched, watched_bytes, PROT_READ | PROT_WRITE);
}

int stop_at_write(void *start, size_t bytes)
{
    watched = start;
    watched_bytes = bytes;
    signal(SIGSEGV, stop_then_allow);
    return mprotect(start, bytes, PROT_READ);
}
