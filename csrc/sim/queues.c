/* KFD's queue calls, and the record of every queue and CU mask. */
#include "driver.h"
#include "engine.h"

#define MAX_PERCENTAGE 100
#define MAX_PRIORITY 15
#define SMALLEST_RING_BYTES 1024
#define FIRST_GFX_WITH_CU_PAIRS 100000
#define DOORBELL_OFFSET(gpu_id, slot) (3ULL << 62 | (u64)(gpu_id) << 46 | (u64)(slot)*8)

static struct engine *engine;

/* When the books are full, their counts say so and the records go here. */
static struct queue_record unlisted_queue;
static struct mask_record unlisted_mask;

void queues_reset(void)
{
    engine = engine_reset();
}

static struct queue *find(u32 id)
{
    return id < MAX_QUEUES && engine->queues[id].exists ? &engine->queues[id] : NULL;
}

static bool are_valid(u64 ring_bytes, u32 percentage, u32 priority)
{
    /* The second byte of the percentage selects an XCD. */
    return (ring_bytes & (ring_bytes - 1)) == 0 && (percentage & 0xff) <= MAX_PERCENTAGE && priority <= MAX_PRIORITY;
}

/* As mask and pause records name it. */
static u32 number_of(const struct queue_record *record)
{
    return (u32)(record - this_machine()->books->queues) + 1;
}

static void record_pause(struct queue_record *record, bool paused)
{
    struct books *books = this_machine()->books;
    if (record->paused == paused || record == &unlisted_queue) {
        return;
    }
    STORE(&record->paused, paused);
    u64 index = FETCH_ADD(&books->pause_count, 1);
    if (index < MAX_PAUSE_RECORDS) {
        books->pauses[index] = (struct pause_record){.paused = paused, .at_ns = now_ns()};
        STORE(&books->pauses[index].queue, number_of(record));
    }
}

/* A percentage of 0 pauses a queue, and so does taking its ring away.
 * One that never had a ring is booked but not served. Nor is PM4 interpreted. */
static void set_ring(struct queue *queue, u64 ring, u64 ring_bytes, u32 percentage)
{
    bool paused = (percentage & 0xff) == 0 || (!ring && queue->created_ring);
    queue->ring = pointer_to(ring);
    queue->ring_bytes = ring_bytes < SMALLEST_RING_BYTES ? SMALLEST_RING_BYTES : ring_bytes;
    queue->enabled = ring && !paused && queue->read_pointer && queue->write_pointer && queue->type != QUEUE_PM4;
    clock_change(queue, NULL, queue->work, paused);
    record_pause(queue->record, paused);
}

static struct queue_record *record_queue(const struct create_queue *call, u32 gpu, u32 id)
{
    struct books *books = this_machine()->books;
    u64 index = FETCH_ADD(&books->queue_count, 1);
    struct queue_record *record = index < MAX_QUEUE_RECORDS ? &books->queues[index] : &unlisted_queue;
    *record = (struct queue_record){.pid = (u32)getpid(), .gpu = gpu, .type = call->type, .priority = call->priority};
    if (index < MAX_QUEUE_RECORDS) {
        books->queue_details[index] = (struct queue_details){id, call->ring_bytes};
    }
    STORE(&record->owner, joined_process()->owner);
    return record;
}

static int create(struct create_queue *call)
{
    int gpu = machine_find_gpu(this_machine(), call->gpu_id);
    if (gpu < 0 || call->type > QUEUE_SDMA_BY_ENGINE ||
        !are_valid(call->ring_bytes, call->percentage, call->priority)) {
        return -EINVAL;
    }
    const u64 addresses[] = {call->ring, call->read_pointer, call->write_pointer};
    for (size_t i = 0; i < COUNT(addresses); i++) {
        if (addresses[i] && !is_mapped(addresses[i])) {
            return -EFAULT;
        }
    }
    u32 id = 0;
    while (find(id)) {
        id++;
    }
    if (id == MAX_QUEUES) {
        return -ENOMEM;
    }
    if (id == engine->queue_extent) {
        engine->queue_extent++;
    }
    if (call->ring && !engine_add_worker()) {
        return -ENOMEM;
    }
    struct queue *queue = &engine->queues[id];
    *queue = (struct queue){.exists = true,
                            .type = call->type,
                            .gpu = (u32)gpu,
                            .created_ring = call->ring,
                            .created_ring_bytes = call->ring_bytes,
                            .read_pointer = pointer_to(call->read_pointer),
                            .write_pointer = pointer_to(call->write_pointer),
                            .record = record_queue(call, (u32)gpu, id)};
    queue->work = &queue->record->unmasked;
    set_ring(queue, call->ring, call->ring_bytes, call->percentage);
    call->queue_id = id;
    call->doorbell_offset = DOORBELL_OFFSET(call->gpu_id, id);
    return 0;
}

/* Takes the queue from the engine. Its memory may be freed as soon as the call returns. */
static void stop(struct queue *queue)
{
    queue->enabled = false;
    engine_wait_for(queue);
}

static int destroy(u32 id)
{
    struct queue *queue = find(id);
    if (!queue) {
        return -EINVAL;
    }
    stop(queue);
    clock_change(queue, NULL, queue->work, true);
    STORE(&queue->record->destroyed, 1);
    queue->exists = false;
    return 0;
}

/* The kernel wants a ring to be one whole buffer. It compares sizes in pages, and not at all below one page. */
static bool can_be_ring(const struct queue *queue, u64 ring, u64 ring_bytes)
{
    struct buffer buffer = {.address = queue->created_ring, .bytes = queue->created_ring_bytes};
    if (ring != buffer.address && !buffers_find(ring, &buffer)) {
        return false;
    }
    return ring == buffer.address && (ring_bytes < PAGE_BYTES || ring_bytes == buffer.bytes);
}

static int update(const struct update_queue *call, u64 *stall_end_ns)
{
    struct queue *queue = find(call->queue_id);
    if (!are_valid(call->ring_bytes, call->percentage, call->priority)) {
        return -EINVAL;
    }
    if (!queue || (call->ring && !can_be_ring(queue, call->ring, call->ring_bytes))) {
        return -EFAULT;
    }
    stop(queue);
    STORE(&queue->record->priority, call->priority);
    set_ring(queue, call->ring, call->ring_bytes, call->percentage);
    FETCH_ADD(&this_machine()->books->gpus[queue->gpu].queue_updates, 1);
    *stall_end_ns = clock_stall(queue);
    return 0;
}

static bool splits_a_pair(const u32 *words)
{
    for (u32 i = 0; i < CU_MASK_WORDS; i++) {
        if ((words[i] ^ words[i] >> 1) & 0x55555555) {
            return true;
        }
    }
    return false;
}

/* Like the kernel, this accepts a mask with no bit set, and ignores bits past the 1024th. */
static int set_cu_mask(const struct set_cu_mask *call, u64 *stall_end_ns)
{
    const struct machine *machine = this_machine();
    struct queue *queue = find(call->queue_id);
    struct mask_record mask = {.at_ns = now_ns()};
    if (call->bit_count == 0 || call->bit_count % 32 != 0) {
        return -EINVAL;
    }
    u64 bytes = smaller(call->bit_count / 8, sizeof mask.words);
    if (!queue || !is_mapped(call->words) || !is_mapped(call->words + bytes - 1)) {
        return -EFAULT;
    }
    memcpy(mask.words, pointer_to(call->words), bytes);
    if (machine->gpus[queue->gpu].gfx_version >= FIRST_GFX_WITH_CU_PAIRS && splits_a_pair(mask.words)) {
        return -EINVAL;
    }
    struct mask_record *record = &unlisted_mask;
    if (queue->record != &unlisted_queue) {
        u64 index = FETCH_ADD(&machine->books->mask_count, 1);
        record = index < MAX_MASK_RECORDS ? &machine->books->masks[index] : record;
        *record = mask;
        STORE(&record->queue, number_of(queue->record));
    }
    clock_change(queue, mask.words, &record->work, queue->launch.is_paused);
    FETCH_ADD(&machine->books->gpus[queue->gpu].mask_changes, 1);
    *stall_end_ns = clock_stall(queue);
    return 0;
}

static int serve(u32 number, union arguments *arguments, u64 *stall_end_ns)
{
    switch (number) {
    case KFD_CREATE_QUEUE:
        return create(&arguments->create_queue);
    case KFD_DESTROY_QUEUE:
        return destroy(arguments->number);
    case KFD_UPDATE_QUEUE:
        return update(&arguments->update_queue, stall_end_ns);
    default:
        return set_cu_mask(&arguments->set_cu_mask, stall_end_ns);
    }
}

int queues_ioctl(u32 number, union arguments *arguments)
{
    u64 stall_end_ns = 0;
    pthread_mutex_lock(&engine->lock);
    int result = serve(number, arguments, &stall_end_ns);
    pthread_mutex_unlock(&engine->lock);
    engine_wake(); /* a queue that was resumed may hold packets */
    /* As in the kernel, the call lasts as long as the stall. By number, since an ioctl is no cancellation point. */
    struct timespec end = timespec_of(stall_end_ns);
    while (now_ns() < stall_end_ns) {
        syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL);
    }
    return result;
}
