/* KFD events, on which the runtime sleeps until a signal changes. */
#include "driver.h"

#define SIGNAL_EVENTS 4096 /* each has a slot in the event page; the other kinds are numbered above */
#define ALL_EVENTS (2 * SIGNAL_EVENTS)
#define WAIT_FOREVER UINT32_MAX
#define EVENT_PAGE_OFFSET (2ULL << 62)

enum { TYPE_SIGNAL = 0, TYPE_DEBUG = 5 };
enum { WAIT_COMPLETE, WAIT_TIMED_OUT, WAIT_FAILED };

struct event {
    u64 age; /* rises with each firing */
    u32 waiters;
    bool exists, signalled, auto_reset;
};

static pthread_mutex_t lock;
static pthread_cond_t fired;
static struct event *events;

void events_reset(void)
{
    pthread_mutex_init(&lock, NULL);
    init_monotonic_condition(&fired);
    events = NULL;
}

static struct event *find(u32 id)
{
    return events && id < ALL_EVENTS && events[id].exists ? &events[id] : NULL;
}

static int create(struct create_event *call)
{
    if (!events) {
        events = calloc((size_t)ALL_EVENTS, sizeof *events);
    }
    bool has_slot = call->type == TYPE_SIGNAL || call->type == TYPE_DEBUG;
    u32 end = has_slot ? SIGNAL_EVENTS : ALL_EVENTS;
    for (u32 id = has_slot ? 1 : SIGNAL_EVENTS; events && id < end; id++) {
        struct event *event = &events[id];
        if (!event->exists && event->waiters == 0) {
            *event = (struct event){.age = 1, .exists = true, .auto_reset = call->auto_reset != 0};
            call->id = call->slot = call->trigger_data = id;
            call->page_offset = has_slot ? EVENT_PAGE_OFFSET : 0;
            return 0;
        }
    }
    return -ENOSPC;
}

static void fire(struct event *event)
{
    event->signalled = !event->auto_reset || event->waiters == 0;
    event->age++;
    if (event->waiters > 0) {
        pthread_cond_broadcast(&fired);
    }
}

void event_fire(u32 id)
{
    pthread_mutex_lock(&lock);
    struct event *event = find(id);
    if (event) {
        fire(event);
    }
    pthread_mutex_unlock(&lock);
}

/* The age at which the event has not fired yet for this waiter. No event has the age 0. */
static u64 start_waiting(struct event *event, u64 last_age)
{
    bool ready = event->signalled || (last_age != 0 && last_age != event->age);
    event->signalled = event->signalled && !event->auto_reset;
    event->waiters++;
    return ready ? 0 : event->age;
}

static u32 wait_result(const struct wait_events *call, const struct event_data *data, const u64 *quiet_ages)
{
    u32 ready = 0;
    for (u32 i = 0; i < call->count; i++) {
        if (!events[data[i].id].exists) {
            return WAIT_FAILED;
        }
        ready += events[data[i].id].age != quiet_ages[i];
    }
    return ready == call->count || (ready > 0 && !call->wait_for_all) ? WAIT_COMPLETE : WAIT_TIMED_OUT;
}

static void sleep_on(struct wait_events *call, const struct event_data *data, const u64 *quiet_ages)
{
    /* The kernel adds one tick of its timer to every timeout. Here that timer runs at 1,000 Hz. */
    struct timespec deadline = timespec_of(now_ns() + (call->timeout_ms + 1ULL) * 1000000ULL);
    bool expired = call->timeout_ms == 0;
    int cancel_state;
    /* An ioctl is no cancellation point, and a cancelled wait would keep the lock. */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    for (;;) {
        call->result = wait_result(call, data, quiet_ages);
        if (call->result != WAIT_TIMED_OUT || expired) {
            break;
        }
        if (call->timeout_ms == WAIT_FOREVER) {
            pthread_cond_wait(&fired, &lock);
        } else {
            expired = pthread_cond_timedwait(&fired, &lock, &deadline) == ETIMEDOUT;
        }
    }
    pthread_setcancelstate(cancel_state, NULL);
}

static int wait_for(struct wait_events *call)
{
    struct event_data *data = pointer_to(call->events);
    call->result = WAIT_FAILED;
    for (u32 i = 0; i < call->count; i++) {
        if (!data || !find(data[i].id)) {
            return -EINVAL;
        }
    }
    u64 *quiet_ages = calloc((size_t)call->count + 1, sizeof *quiet_ages);
    if (!quiet_ages) {
        return -ENOMEM;
    }
    for (u32 i = 0; i < call->count; i++) {
        quiet_ages[i] = start_waiting(&events[data[i].id], data[i].id < SIGNAL_EVENTS ? data[i].last_age : 0);
    }
    sleep_on(call, data, quiet_ages);
    for (u32 i = 0; i < call->count; i++) {
        struct event *event = &events[data[i].id];
        event->waiters--;
        if (call->result == WAIT_COMPLETE && data[i].id < SIGNAL_EVENTS && data[i].last_age != 0 &&
            event->age != quiet_ages[i]) {
            data[i].last_age = event->age;
        }
    }
    free(quiet_ages);
    return call->result == WAIT_FAILED ? -EIO : 0;
}

static int serve(u32 number, union arguments *arguments)
{
    if (number == KFD_CREATE_EVENT) {
        return create(&arguments->create_event);
    }
    if (number == KFD_WAIT_EVENTS) {
        return wait_for(&arguments->wait_events);
    }
    struct event *event = find(arguments->number);
    if (!event) {
        return -EINVAL;
    }
    if (number == KFD_RESET_EVENT) {
        event->signalled = false;
    } else {
        event->exists = number != KFD_DESTROY_EVENT;
        fire(event);
    }
    return 0;
}

int events_ioctl(u32 number, union arguments *arguments)
{
    pthread_mutex_lock(&lock);
    int result = serve(number, arguments);
    pthread_mutex_unlock(&lock);
    return result;
}
