/* As much of a ROCm runtime as the agent can see: one queue, and a thread whose waits give the shim its ticks.
 * It rests between them, so that a thousand processes leave the agent a core. Linked into the tests' client. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define CREATE_EVENT 0xC0204B08
#define CREATE_QUEUE 0xC0584B02
#define WAIT_EVENTS 0xC0184B0C
#define SIGNAL_EVENT 0
#define MEMORY_FAULT_EVENT 8
#define AQL_QUEUE 2
#define REST_US 240000

static int (*driver_call)(int fd, unsigned long request, void *arguments);
static int kfd;
static volatile uint64_t write_index, read_index, period_ms, busy_ms, offset_ms;

static void must_call(unsigned long request, void *arguments)
{
    if (driver_call(kfd, request, arguments) != 0)
        abort();
}

static uint32_t create_event(uint32_t type)
{
    struct {
        uint64_t page_offset;
        uint32_t trigger_data, type, auto_reset, node, id, slot;
    } event = {.type = type};
    must_call(CREATE_EVENT, &event);
    return event.id;
}

static int is_busy(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return period_ms && (now.tv_sec * 1000 + now.tv_nsec / 1000000 + offset_ms) % period_ms < busy_ms;
}

static void *tick(void *unused)
{
    struct {
        uint64_t data[5];
        uint32_t id, padding;
    } events[] = {{.id = create_event(SIGNAL_EVENT)}, {.id = create_event(MEMORY_FAULT_EVENT)}};
    for (;; usleep(REST_US)) {
        if (is_busy())
            write_index = ++read_index;
        struct {
            void *events;
            uint32_t count, waits_for_all, timeout_ms, result;
        } wait = {events, 2, 0, UINT32_MAX, 0};
        must_call(WAIT_EVENTS, &wait);
    }
    return unused;
}

int start_runtime(void *ioctl_function, int kfd_fd, uint32_t gpu_id)
{
    driver_call = ioctl_function;
    kfd = kfd_fd;
    struct {
        volatile uint64_t *ring, *write_index, *read_index, *doorbell;
        uint32_t ring_bytes, gpu_id, type, percentage, priority, id;
        uint64_t rest[4];
    } queue = {NULL, &write_index, &read_index, NULL, 4096, gpu_id, AQL_QUEUE, 100, 7, 0, {0}};
    must_call(CREATE_QUEUE, &queue);
    pthread_t thread;
    return pthread_create(&thread, NULL, tick, NULL);
}

/* From now on the queue has work for `busy` milliseconds of every `period`. */
int set_spells(uint64_t period, uint64_t busy, uint64_t offset)
{
    busy_ms = busy;
    offset_ms = offset;
    period_ms = period;
    return 0;
}
