/* The kernel may copy a write bytewise, and let a reader see half of each value. So the store goes through a mapping.
 * That raises SIGBUS if the grant's owner has just truncated the file, so a handler is in place for the one store. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <signal.h>
#include <sys/mman.h>

#include "grant_store.h"

/* Python's lock guards these. Unlike a mutex of our own, it is never held by another thread during os.fork. */
static char *volatile page;
static volatile sig_atomic_t has_faulted;
static struct sigaction programs_action;

static void on_bus_error(int number, siginfo_t *details, void *context)
{
    (void)context;
    bool is_ours = details->si_code > 0 && (uintptr_t)details->si_addr - (uintptr_t)page < PAGE_BYTES;
    /* The store runs again when this returns, and then lands in private memory. */
    if (is_ours &&
        mmap(page, PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) {
        has_faulted = true;
        return;
    }
    sigaction(number, &programs_action, NULL);
    (void)raise(number);
}

int vgpu_grant_store(int fd, size_t offset, uint64_t value)
{
    struct vgpu_grant_summary summary;
    int result = vgpu_grant_check(fd, 0, &summary);
    if (result < 0)
        return result;
    char *mapped = sys_map_file_from(fd, offset - offset % PAGE_BYTES, PAGE_BYTES, MAP_FOR_READ_WRITE);
    if (!mapped)
        return -ERR_ACCES;

    PyGILState_STATE lock = PyGILState_Ensure();
    page = mapped;
    has_faulted = false;
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO}, &programs_action);
    __atomic_store_n((uint64_t *)(mapped + offset % PAGE_BYTES), value, __ATOMIC_SEQ_CST);
    sigaction(SIGBUS, &programs_action, NULL);
    result = has_faulted ? VGPU_ERROR_DAMAGED : 0;
    sys_unmap(mapped, PAGE_BYTES);
    PyGILState_Release(lock);
    return result;
}
