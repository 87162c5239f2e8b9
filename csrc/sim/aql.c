/* AQL packets: barriers, dispatches, and the exchange by which a queue asks the runtime for scratch. */
#include "driver.h"
#include "engine.h"

enum { PACKET_VENDOR, PACKET_INVALID, PACKET_DISPATCH, PACKET_BARRIER_AND, PACKET_AGENT, PACKET_BARRIER_OR };
enum { VENDOR_BARRIER_VALUE = 2 };
enum { EQUAL, NOT_EQUAL, LESS, NOT_LESS };
enum { NEED_SCRATCH_WAVE64 = 0x1, RECLAIM_SCRATCH = 0x200, NEED_SCRATCH_WAVE32 = 0x400 };

#define USE_SCRATCH_ONCE (1U << 4)

struct signal {
    int64_t kind, value;
    u64 *mailbox;
    u32 event_id, padding;
    u64 start_ns, end_ns;
};

struct packet {
    union {
        u16 header;
        struct {
            u16 header, dimensions, group[4];
            u32 grid[3], private_bytes, group_bytes;
            u64 kernel, arguments, reserved;
        } dispatch;
        struct {
            u64 header;
            const struct signal *signals[5];
        } barrier;
        struct {
            u16 header;
            u8 format;
            const struct signal *signal;
            int64_t value, mask;
            u32 condition;
        } vendor;
    };
    struct signal *completion;
};
_Static_assert(sizeof(struct packet) == 64, "an AQL packet has 64 bytes");

/* The runtime's description of a queue, from the read pointer on. */
struct queue_tail {
    u64 read_pointer;
    u32 other_fields[10];
    u32 scratch_bytes_per_lane; /* as if waves had 64 lanes */
    u32 properties;
    u64 scratch_last_used;
    struct signal *inactive;
};

/* The signal may be destroyed as soon as its value changes, so all else is read first. */
static void add_to_signal(struct signal *signal, int64_t change)
{
    u64 *mailbox = signal->mailbox;
    u32 event_id = signal->event_id;
    FETCH_ADD(&signal->value, change);
    if (mailbox) {
        event_fire(event_id);
    }
}

static bool barrier_is_open(const struct packet *packet, bool needs_all)
{
    u32 named = 0;
    u32 done = 0;
    for (size_t i = 0; i < COUNT(packet->barrier.signals); i++) {
        const struct signal *signal = packet->barrier.signals[i];
        named += signal != NULL;
        done += signal && LOAD(&signal->value) == 0;
    }
    return done == named || (!needs_all && done > 0);
}

static bool value_is_reached(const struct packet *packet)
{
    if (packet->vendor.format != VENDOR_BARRIER_VALUE || !packet->vendor.signal) {
        return true;
    }
    int64_t value = LOAD(&packet->vendor.signal->value) & packet->vendor.mask;
    switch (packet->vendor.condition) {
    case EQUAL:
        return value == packet->vendor.value;
    case NOT_EQUAL:
        return value != packet->vendor.value;
    case LESS:
        return value < packet->vendor.value;
    default:
        return value >= packet->vendor.value;
    }
}

/* The queue stops until the runtime has set the signal back to zero. */
static void call_runtime(struct queue *queue, int64_t code)
{
    queue->awaiting_runtime = true;
    add_to_signal(((struct queue_tail *)queue->read_pointer)->inactive, code);
}

static void note_skipped_blit(struct queue *queue, const struct kernel *kernel)
{
    if (FETCH_ADD(&queue->record->skipped_blits, 1) == 0) {
        warn("the runtime's kernel %s (%u arguments) is not simulated; its output is left unchanged", kernel->blit_name,
             kernel->argument_count);
    }
}

static void start_launch(struct queue *queue, const struct packet *packet)
{
    u64 workgroups = 1, group_items = 1;
    for (size_t axis = 0; axis < COUNT(packet->dispatch.grid); axis++) {
        u64 items = packet->dispatch.group[axis] ? packet->dispatch.group[axis] : 1;
        u64 groups = (packet->dispatch.grid[axis] + items - 1) / items;
        workgroups = smaller(workgroups * (groups ? groups : 1), UINT32_MAX);
        group_items *= items;
    }
    queue->ending.start_ns = clock_start(queue, workgroups, group_items);
}

static bool dispatch(struct queue *queue, const struct packet *packet)
{
    const struct queue_tail *tail = (const struct queue_tail *)queue->read_pointer;
    struct kernel kernel = kernel_at(packet->dispatch.kernel);
    const u8 *arguments = pointer_to(packet->dispatch.arguments);
    u32 scratch_bytes = packet->dispatch.private_bytes / (kernel.wave32 ? 2 : 1);
    if (scratch_bytes > 0 && tail->inactive && scratch_bytes > LOAD(&tail->scratch_bytes_per_lane)) {
        call_runtime(queue, kernel.wave32 ? NEED_SCRATCH_WAVE32 : NEED_SCRATCH_WAVE64);
        return false;
    }
    if (kernel.kind == KERNEL_HIP_BLIT) {
        enum blit_result result = run_hip_blit(&kernel, arguments);
        if (result == BLIT_UNKNOWN) {
            note_skipped_blit(queue, &kernel);
        }
        return result != BLIT_WAITING;
    }
    if (kernel.kind == KERNEL_APPLICATION || run_rocr_blit(arguments, packet->dispatch.grid[0]) == BLIT_UNKNOWN) {
        FETCH_ADD(&queue->record->launches, 1);
        if (this_machine()->has_clock) {
            start_launch(queue, packet);
        }
    }
    return true;
}

static bool execute(struct queue *queue, const struct packet *packet, u32 type)
{
    switch (type) {
    case PACKET_INVALID: /* not written yet */
        return false;
    case PACKET_DISPATCH:
        return dispatch(queue, packet);
    case PACKET_BARRIER_AND:
    case PACKET_BARRIER_OR:
        return barrier_is_open(packet, type == PACKET_BARRIER_AND);
    case PACKET_VENDOR:
        return value_is_reached(packet);
    default:
        return true;
    }
}

static void complete(struct queue *queue, u64 end_ns)
{
    const struct queue_tail *tail = (const struct queue_tail *)queue->read_pointer;
    const struct ending *ending = &queue->ending;
    if (ending->used_scratch && (LOAD(&tail->properties) & USE_SCRATCH_ONCE)) {
        call_runtime(queue, RECLAIM_SCRATCH);
    }
    if (ending->signal) {
        ending->signal->start_ns = ending->start_ns;
        ending->signal->end_ns = end_ns;
        add_to_signal(ending->signal, -1);
    }
}

/* Hardware may move the read pointer past a launch as soon as that has begun. So does this, and a long
 * launch with nothing behind it leaves the queue looking empty. */
static bool take_packet(struct queue *queue)
{
    const struct queue_tail *tail = (const struct queue_tail *)queue->read_pointer;
    if (queue->awaiting_runtime && LOAD(&tail->inactive->value) != 0) {
        return false;
    }
    queue->awaiting_runtime = false;

    u64 index = LOAD(queue->read_pointer);
    struct packet *packet = (struct packet *)(queue->ring + index * sizeof *packet % queue->ring_bytes);
    u32 type = LOAD(&packet->header) & 0xff;
    queue->ending.start_ns = now_ns();
    if (!execute(queue, packet, type)) {
        return false;
    }
    queue->ending.signal = packet->completion;
    queue->ending.used_scratch = type == PACKET_DISPATCH && packet->dispatch.private_bytes > 0 && tail->inactive;
    FETCH_ADD(&LOAD(&queue->work)->packets, 1);
    STORE(&packet->header, PACKET_INVALID);
    STORE(queue->read_pointer, index + 1);
    return true;
}

bool aql_step(struct queue *queue)
{
    if (has_launch(queue)) {
        u64 end_ns = clock_step(queue);
        if (end_ns) {
            complete(queue, end_ns);
        }
        return end_ns != 0;
    }
    if (!take_packet(queue)) {
        clock_note_wait(queue);
        return false;
    }
    if (!has_launch(queue)) {
        complete(queue, queue->ending.signal ? now_ns() : 0);
    }
    return true;
}
