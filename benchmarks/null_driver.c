/* A driver that costs nothing, preloaded ahead of the simulated one: what remains is the shim's own time. */
#include <stdint.h>

enum { ALLOCATE = 0x16, FREE = 0x17 };

/* As in KFD, the handle of a freed buffer is the next to be given out. */
static __thread __attribute__((tls_model("initial-exec"))) uint64_t last_handle;
static uint64_t thread_count;

int ioctl(int fd, unsigned long request, uint64_t *arguments)
{
    (void)fd;
    if ((request & 0xff) == ALLOCATE) {
        if (!last_handle)
            last_handle = __atomic_add_fetch(&thread_count, 1, __ATOMIC_RELAXED) << 32;
        arguments[2] = ++last_handle;
    } else if ((request & 0xff) == FREE && arguments[0] == last_handle) {
        last_handle--;
    }
    return 0;
}
