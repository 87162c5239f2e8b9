#include "ticks.h"

#include "size.h"

enum { WINDOW_SECONDS = 10, MILLISECOND_BITS = 10, MOST_MILLISECONDS = 1000 };

struct vgpu_tick *vgpu_tick_claim(struct vgpu_tenant *tenant, const struct vgpu_column *column)
{
    uint64_t offset = vgpu_tick_offset((size_t)(column - tenant->ledger->columns), tenant->slot);
    int fd = vgpu_ledger_descriptor(tenant);
    if (fd < 0 || vgpu_file_back(fd, offset, sizeof(struct vgpu_tick)) < 0)
        return NULL;
    char *page = sys_map_file_from(fd, offset - offset % PAGE_BYTES, PAGE_BYTES, MAP_FOR_READ_WRITE);
    if (!page)
        return NULL;
    sys_advise(page, PAGE_BYTES, ADVISE_DONT_FORK);
    struct vgpu_tick *tick = (struct vgpu_tick *)(page + offset % PAGE_BYTES);
    *tick = (struct vgpu_tick){0};
    __atomic_store_n(&tick->joined_at_ns, tenant->ledger->slots[tenant->slot].joined_at_ns, __ATOMIC_SEQ_CST);
    return tick;
}

void vgpu_tick_note_cus(struct vgpu_tick *tick, const struct vgpu_mask *cus)
{
    for (size_t i = 0; i < COUNT_OF(cus->words); i++)
        __atomic_store_n(&tick->cus.words[i], cus->words[i], __ATOMIC_SEQ_CST);
}

/* An entry of `recent` has the low bits of its second above its busy milliseconds. */
static uint32_t milliseconds_in(uint32_t entry, uint64_t second)
{
    uint32_t milliseconds = entry ^ (uint32_t)(second << MILLISECOND_BITS);
    return milliseconds <= MOST_MILLISECONDS ? milliseconds : 0;
}

static void add_to_second(struct vgpu_activity *activity, uint64_t second, uint64_t milliseconds)
{
    uint32_t *entry = &activity->recent[second % COUNT_OF(activity->recent)];
    uint32_t old = __atomic_load_n(entry, __ATOMIC_RELAXED), sum;
    do
        sum = (uint32_t)min_u64(milliseconds_in(old, second) + milliseconds, MOST_MILLISECONDS);
    while (!__atomic_compare_exchange_n(entry, &old, (uint32_t)(second << MILLISECOND_BITS) | sum, true,
                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

/* Moves the end of the counted time up to now, and returns how much of the last `busy_ms` that covered. */
static uint64_t take_uncounted(struct vgpu_activity *activity, uint64_t now_ms, uint64_t busy_ms)
{
    uint64_t counted_ms = __atomic_load_n(&activity->counted_until_ms, __ATOMIC_RELAXED);
    do {
        /* A sibling may be a little ahead. If it is far ahead, the clock was set back. */
        if (counted_ms - now_ms < MOST_MILLISECONDS)
            return 0;
    } while (!__atomic_compare_exchange_n(&activity->counted_until_ms, &counted_ms, now_ms, true, __ATOMIC_RELAXED,
                                          __ATOMIC_RELAXED));
    return min_u64(now_ms - counted_ms, busy_ms);
}

uint64_t vgpu_activity_note(struct vgpu_activity *activity, uint64_t now_ns, uint64_t busy_ns)
{
    __atomic_store_n(&activity->active_at_ns, now_ns, __ATOMIC_RELAXED);
    if (!busy_ns)
        return 0;
    uint64_t now_ms = now_ns / MILLISECOND_NS, from_ms = (now_ns - min_u64(busy_ns, SECOND_NS)) / MILLISECOND_NS;
    uint64_t busy_ms = take_uncounted(activity, now_ms, now_ms - from_ms);
    __atomic_fetch_add(&activity->busy_ms, busy_ms, __ATOMIC_RELAXED);
    uint64_t in_this_second_ms = min_u64(busy_ms, now_ms % 1000);
    add_to_second(activity, now_ms / 1000, in_this_second_ms);
    if (busy_ms > in_this_second_ms)
        add_to_second(activity, now_ms / 1000 - 1, busy_ms - in_this_second_ms);
    return busy_ms;
}

void vgpu_ledger_ring(struct vgpu_tenant *tenant)
{
    int fd = vgpu_ledger_descriptor(tenant);
    if (fd >= 0)
        vgpu_file_write(fd, "", 1, offsetof(struct vgpu_ledger_head, bell));
}

int vgpu_ticks_read(int fd, uint32_t index, uint32_t slot_count, struct vgpu_tick *ticks)
{
    if (index >= VGPU_MAX_GPUS || slot_count > VGPU_MAX_SLOTS)
        return -ERR_INVAL;
    long done =
        sys_call(NR_PREAD, fd, (long)ticks, (long)(slot_count * sizeof *ticks), (long)vgpu_tick_offset(index, 0));
    if (done < 0)
        return (int)done;
    for (size_t slot = (size_t)done / sizeof *ticks; slot < slot_count; slot++)
        ticks[slot] = (struct vgpu_tick){0};
    return 0;
}

void vgpu_activity_describe(const struct vgpu_activity *activity, uint64_t now_ns, struct vgpu_activity_report *report)
{
    uint64_t now_second = now_ns / SECOND_NS, recent_ms = 0;
    for (uint64_t age = 0; age <= WINDOW_SECONDS; age++) {
        uint64_t second = now_second - age;
        uint64_t busy_ms = milliseconds_in(activity->recent[second % COUNT_OF(activity->recent)], second);
        /* Only the end of the oldest second is still in the window. */
        recent_ms += age < WINDOW_SECONDS ? busy_ms : busy_ms * (SECOND_NS - now_ns % SECOND_NS) / SECOND_NS;
    }
    const uint64_t window_ms = WINDOW_SECONDS * UINT64_C(1000);
    report->busy_ratio = (double)min_u64(recent_ms, window_ms) / (double)window_ms;
    report->busy_seconds = (double)min_u64(activity->busy_ms, now_ns / MILLISECOND_NS) / 1000;
    report->active_at_ns = min_u64(activity->active_at_ns, now_ns);
}

bool vgpu_tick_describe(const struct vgpu_tick *tick, const struct vgpu_slot *owner, uint64_t now_ns,
                        struct vgpu_tick_report *report)
{
    if (!tick->joined_at_ns || tick->joined_at_ns != owner->joined_at_ns)
        return false;
    report->is_fresh = now_ns - tick->ticked_at_ns < VGPU_FRESH_NS;
    report->wanted_bytes = min_u64(tick->wanted_bytes, VGPU_MAX_SIZE_BYTES);
    report->asked_at_ns = min_u64(tick->asked_at_ns, now_ns);
    report->cus = tick->cus;
    vgpu_activity_describe(&tick->activity, now_ns, &report->activity);
    return true;
}
