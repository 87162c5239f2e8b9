/* Shared virtual memory: ordinary host memory that has attributes, and that a prefetch moves into VRAM.
 *
 * Only the books change; the pages stay where they are. No GPU code runs, so no page fault moves anything.
 */
#include "driver.h"

#define MAX_RANGES (1U << 18)
#define IN_HOST_MEMORY 0
#define NO_LOCATION UINT32_MAX
#define DEFAULT_FLAGS 0x3 /* host access, coherent */
#define DEFAULT_GRANULARITY 9
#define MAX_GRANULARITY 0x3f

enum { SET_ATTRIBUTES, GET_ATTRIBUTES };
enum { PREFERRED, PREFETCH, ACCESS, ACCESS_IN_PLACE, NO_ACCESS, SET_FLAGS, CLEAR_FLAGS, GRANULARITY };

struct range {
    u64 start, end;
    u32 preferred, prefetch, flags, granularity;
    int vram_gpu;        /* -1 while it is in host memory */
    u8 access[MAX_GPUS]; /* ACCESS, ACCESS_IN_PLACE or NO_ACCESS */
};

/* Sorted and disjoint. They have a lock and storage of their own, because malloc may call munmap. */
static struct range *ranges;
static u32 range_count;
static pthread_mutex_t lock;

static int32_t xnack_enabled;

void svm_reset(void)
{
    ranges = NULL;
    range_count = 0;
    pthread_mutex_init(&lock, NULL);
}

/* A negative mode asks for the present one. */
int svm_set_xnack_mode(int32_t *mode)
{
    if (*mode >= 0) {
        STORE(&xnack_enabled, *mode != 0);
    }
    *mode = LOAD(&xnack_enabled);
    return 0;
}

static struct range default_range(u64 start, u64 end)
{
    struct range range = {start, end, NO_LOCATION, NO_LOCATION, DEFAULT_FLAGS, DEFAULT_GRANULARITY, -1, {0}};
    memset(range.access, LOAD(&xnack_enabled) ? ACCESS : NO_ACCESS, sizeof range.access);
    return range;
}

/* The index of the first range that ends after `address`. */
static u32 first_after(u64 address)
{
    u32 low = 0, high = range_count;
    while (low < high) {
        u32 middle = (low + high) / 2;
        if (ranges[middle].end <= address) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static bool insert(u32 index, struct range range)
{
    if (range_count == MAX_RANGES) {
        return false;
    }
    memmove(&ranges[index + 1], &ranges[index], (range_count - index) * sizeof *ranges);
    ranges[index] = range;
    STORE(&range_count, range_count + 1);
    return true;
}

static bool split_at(u64 address)
{
    u32 index = first_after(address);
    if (index == range_count || ranges[index].start >= address) {
        return true;
    }
    if (!insert(index, ranges[index])) {
        return false;
    }
    ranges[index].end = ranges[index + 1].start = address;
    return true;
}

/* If the card has no room, the range stays in host memory, and that is no error. */
static void move(struct range *range, int gpu)
{
    u32 slot = OWNER_SLOT(joined_process()->owner);
    if (gpu == range->vram_gpu) {
        return;
    }
    if (range->vram_gpu >= 0) {
        books_migrate_out(this_machine(), slot, (u32)range->vram_gpu, range->end - range->start);
    }
    range->vram_gpu =
        gpu >= 0 && books_migrate_in(this_machine(), slot, (u32)gpu, range->end - range->start) ? gpu : -1;
}

static void remove_ranges(u32 first, u32 end)
{
    for (u32 index = first; index < end; index++) {
        move(&ranges[index], -1);
    }
    memmove(&ranges[first], &ranges[end], (range_count - end) * sizeof *ranges);
    STORE(&range_count, range_count - (end - first));
}

void svm_unmapped(u64 start, u64 bytes)
{
    if (!joined_process() || !LOAD(&range_count)) {
        return;
    }
    u64 end = round_up(start + bytes, PAGE_BYTES);
    pthread_mutex_lock(&lock);
    if (split_at(start) && split_at(end)) {
        remove_ranges(first_after(start), first_after(end));
    }
    pthread_mutex_unlock(&lock);
}

/* libc's free unmaps memory without passing our munmap. The ranges in host memory matter only when room runs out. */
static void remove_unmapped_ranges(void)
{
    bool is_crowded = range_count > MAX_RANGES / 2;
    for (u32 index = range_count; index-- > 0;) {
        if ((ranges[index].vram_gpu >= 0 || is_crowded) && !is_mapped(ranges[index].start)) {
            remove_ranges(index, index + 1);
        }
    }
}

static bool is_valid(struct svm_attribute attribute)
{
    bool is_gpu = machine_find_gpu(this_machine(), attribute.value) >= 0;
    switch (attribute.type) {
    case PREFERRED:
        return is_gpu || attribute.value == IN_HOST_MEMORY || attribute.value == NO_LOCATION;
    case PREFETCH:
        return is_gpu || attribute.value == IN_HOST_MEMORY;
    case ACCESS:
    case ACCESS_IN_PLACE:
    case NO_ACCESS:
        return is_gpu;
    default:
        return attribute.type <= GRANULARITY;
    }
}

static void apply(struct range *range, struct svm_attribute attribute)
{
    switch (attribute.type) {
    case PREFERRED:
        range->preferred = attribute.value;
        break;
    case PREFETCH:
        range->prefetch = attribute.value;
        break;
    case SET_FLAGS:
        range->flags |= attribute.value;
        break;
    case CLEAR_FLAGS:
        range->flags &= ~attribute.value;
        break;
    case GRANULARITY:
        range->granularity = (u32)smaller(attribute.value, MAX_GRANULARITY);
        break;
    default:
        range->access[machine_find_gpu(this_machine(), attribute.value)] = (u8)attribute.type;
    }
}

static int set_attributes(const struct svm_call *call)
{
    const struct machine *machine = this_machine();
    u64 end = call->address + call->bytes;
    for (u32 i = 0; i < call->count; i++) {
        if (!is_valid(call->attributes[i])) {
            return -EINVAL;
        }
    }
    if (!split_at(call->address) || !split_at(end)) {
        return -ENOMEM;
    }
    u32 index = first_after(call->address);
    for (u64 address = call->address; address < end; address = ranges[index++].end) {
        u64 next_start = index < range_count ? smaller(ranges[index].start, end) : end;
        if (address < next_start && !insert(index, default_range(address, next_start))) {
            return -ENOMEM;
        }
        for (u32 i = 0; i < call->count; i++) {
            apply(&ranges[index], call->attributes[i]);
        }
        /* An APU's memory is the host's, so nothing moves there. */
        int gpu = machine_find_gpu(machine, ranges[index].prefetch);
        move(&ranges[index], gpu >= 0 && !machine->gpus[gpu].is_apu ? gpu : -1);
    }
    return 0;
}

/* The attributes that the ranges in a span share. Like the kernel, this ignores the gaps between them. */
static struct range common_attributes(u64 start, u64 end, u32 *any_flags)
{
    u32 index = first_after(start);
    struct range common = index < range_count && ranges[index].start < end ? ranges[index] : default_range(start, end);
    *any_flags = common.flags;
    for (; index < range_count && ranges[index].start < end; index++) {
        const struct range *range = &ranges[index];
        common.preferred = range->preferred == common.preferred ? common.preferred : NO_LOCATION;
        common.prefetch = range->prefetch == common.prefetch ? common.prefetch : NO_LOCATION;
        common.granularity = (u32)smaller(common.granularity, range->granularity);
        common.flags &= range->flags;
        *any_flags |= range->flags;
        for (u32 gpu = 0; gpu < MAX_GPUS; gpu++) {
            common.access[gpu] = range->access[gpu] == common.access[gpu] ? common.access[gpu] : NO_ACCESS;
        }
    }
    return common;
}

static int get_attributes(struct svm_call *call)
{
    u32 any_flags;
    struct range common = common_attributes(call->address, call->address + call->bytes, &any_flags);
    const u32 values[] = {[PREFERRED] = common.preferred,
                          [PREFETCH] = common.prefetch,
                          [SET_FLAGS] = common.flags,
                          [CLEAR_FLAGS] = ~any_flags,
                          [GRANULARITY] = common.granularity};
    for (struct svm_attribute *asked = call->attributes; asked < call->attributes + call->count; asked++) {
        int gpu = machine_find_gpu(this_machine(), asked->value);
        if (asked->type == ACCESS && gpu >= 0) {
            asked->type = common.access[gpu];
        } else if (asked->type <= PREFETCH || (asked->type >= SET_FLAGS && asked->type <= GRANULARITY)) {
            asked->value = values[asked->type];
        } else {
            return -EINVAL;
        }
    }
    return 0;
}

static int serve(struct svm_call *call)
{
    if (!ranges) {
        void *storage = kernel_mmap(NULL, MAX_RANGES * sizeof *ranges, PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (storage == MAP_FAILED) {
            return -ENOMEM;
        }
        ranges = storage;
    }
    remove_unmapped_ranges();
    /* This msync does nothing, but fails if any page is not mapped. */
    if (msync(pointer_to(call->address), call->bytes, MS_ASYNC) != 0) {
        return -EFAULT;
    }
    return call->operation == SET_ATTRIBUTES ? set_attributes(call) : get_attributes(call);
}

int svm_ioctl(struct svm_call *call)
{
    if (!call->address || !call->bytes || (call->address | call->bytes) % PAGE_BYTES ||
        call->operation > GET_ATTRIBUTES || call->count > COUNT(call->attributes)) {
        return -EINVAL;
    }
    pthread_mutex_lock(&lock);
    int result = serve(call);
    pthread_mutex_unlock(&lock);
    return result;
}
