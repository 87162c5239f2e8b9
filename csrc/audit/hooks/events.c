/* One thread of ROCr's sleeps on the event for memory faults, for as long as the runtime is up. It ignores what its
 * wait returns, checks its signals and sleeps again. So a shorter timeout gives a tick. No other wait is changed. */
#include "events.h"

#include "compute/tick.h"

/* Never 0. Event ids are unique only for one descriptor. */
static uint64_t key_of(const struct driver_call *call, uint32_t event_id)
{
    return (uint64_t)(call->fd + 1) << 32 | event_id;
}

static bool replace_fault_event(uint64_t old, uint64_t new)
{
    for (size_t i = 0; i < COUNT_OF(process.fault_events); i++) {
        uint64_t expected = old;
        if (__atomic_load_n(&process.fault_events[i], __ATOMIC_RELAXED) == old &&
            __atomic_compare_exchange_n(&process.fault_events[i], &expected, new, false, __ATOMIC_SEQ_CST,
                                        __ATOMIC_SEQ_CST))
            return true;
    }
    return false;
}

static int create_event(const struct driver_call *call)
{
    const struct kfd_create_event *event = call->arguments;
    int result = driver_forward(call);
    if (result >= 0 && event->type == KFD_EVENT_MEMORY_FAULT && replace_fault_event(0, key_of(call, event->id)))
        tick_expect();
    return result;
}

static int destroy_event(const struct driver_call *call)
{
    if (replace_fault_event(key_of(call, *(uint32_t *)call->arguments), 0))
        tick_stop(call->fd);
    return driver_forward(call);
}

static bool waits_for_faults(const struct driver_call *call, const struct kfd_wait_events *wait)
{
    /* That thread also waits for the signal that wakes it, and sets no deadline. */
    if (wait->count < 2 || wait->timeout_ms < KFD_LONGEST_WAIT_MS || wait->waits_for_all || !wait->events)
        return false;
    for (size_t i = 0; i < COUNT_OF(process.fault_events); i++) {
        uint64_t key = __atomic_load_n(&process.fault_events[i], __ATOMIC_RELAXED);
        for (uint32_t k = 0; key && k < wait->count; k++)
            if (key_of(call, wait->events[k].id) == key)
                return true;
    }
    return false;
}

/* The timeout goes back to ROCr. If we waited again here, an event that fires as the wait expires could be lost. */
static int wait_for_events(const struct driver_call *call)
{
    struct kfd_wait_events *wait = call->arguments;
    if (!waits_for_faults(call, wait))
        return driver_forward(call);
    uint32_t timeout_ms = wait->timeout_ms;
    wait->timeout_ms = tick_run(call->site);
    int result = driver_forward(call);
    wait->timeout_ms = timeout_ms;
    return result;
}

int events_call(const struct driver_call *call, unsigned number)
{
    if (!process_is_joined() || !process.has_records)
        return driver_forward(call);
    switch (number) {
    case KFD_CREATE_EVENT:
        return create_event(call);
    case KFD_DESTROY_EVENT:
        return destroy_event(call);
    case KFD_WAIT_EVENTS:
        return wait_for_events(call);
    default:
        return driver_forward(call);
    }
}
