/* The runtime's own copy and fill kernels, done on the host. Code objects reach VRAM through them. */
#include "driver.h"
#include "engine.h"

/* An argument's value, or for a vector the address of its elements. */
typedef u64 argument_list[MAX_ARGUMENTS];

/* Old kernels take one pointer for each element size (1, 2, 4... bytes), and all but one are null. */
static u64 chosen_pointer(const u64 *pointers, u32 count, u64 *element_bytes)
{
    u32 i = 0;
    while (i + 1 < count && !pointers[i]) {
        i++;
    }
    *element_bytes = 1ULL << i;
    return pointers[i];
}

/* bytes, words, pattern, pattern length, offset, repeats */
static bool fill_unaligned(const argument_list a)
{
    u64 element = a[0] ? 1 : sizeof(u32);
    transfer_fill((a[0] | a[1]) + a[4] * element, a[5] * a[3] * element, host_address(a[2]), a[3] * element);
    return true;
}

/* four pointers, pattern, pattern length, offset, repeats */
static bool fill_by_count(const argument_list a)
{
    u64 element;
    u64 start = chosen_pointer(a, 4, &element);
    transfer_fill(start + a[6] * element, a[7] * a[5] * element, host_address(a[4]), a[5] * element);
    return true;
}

/* five pointers, pattern, pattern length, offset, end */
static bool fill_from_offset(const argument_list a)
{
    u64 element;
    u64 start = chosen_pointer(a, 5, &element);
    start += a[7] * element;
    transfer_fill(start, a[8] - start, host_address(a[5]), a[6] * element);
    return true;
}

/* start, pattern, pattern length, element size, end */
static bool fill_to_end(const argument_list a)
{
    transfer_fill(a[0], a[4] - a[0], host_address(a[1]), a[2] * a[3]);
    return true;
}

/* four pointers, pattern, pattern length, offset, width, height, pitch */
static bool fill_rows(const argument_list a)
{
    u64 element;
    u64 start = chosen_pointer(a, 4, &element);
    for (u64 row = 0; row < a[8]; row++) {
        transfer_fill(start + (a[6] + row * a[9]) * element, a[7], host_address(a[4]), a[5] * element);
    }
    return true;
}

/* source, target, their offsets, words plus one, remaining bytes */
static bool copy_words(const argument_list a)
{
    transfer_copy(a[1] + a[3], a[0] + a[2], (a[4] - 1) * sizeof(u32) + a[5]);
    return true;
}

/* source, target, their offsets, bytes */
static bool copy_from_offsets(const argument_list a)
{
    transfer_copy(a[1] + a[3], a[0] + a[2], a[4]);
    return true;
}

/* source, target, bytes */
static bool copy_bytes(const argument_list a)
{
    transfer_copy(a[1], a[0], a[2]);
    return true;
}

/* source, target, their offsets, elements, element size */
static bool copy_elements(const argument_list a)
{
    transfer_copy(a[1] + a[3] * a[5], a[0] + a[2] * a[5], a[4] * a[5]);
    return true;
}

static struct box_side box_side(u64 address, u64 vector, u64 element_bytes)
{
    const u64 *row_slice_start = pointer_to(vector);
    return (struct box_side){address + row_slice_start[2] * element_bytes, row_slice_start[0] * element_bytes,
                             row_slice_start[1] * element_bytes};
}

/* source, target, their shapes, (width, rows, slices, element size) */
static bool copy_box(const argument_list a)
{
    const u64 *size = pointer_to(a[4]);
    transfer_box(box_side(a[1], a[3], size[3]), box_side(a[0], a[2], size[3]), size[0] * size[3], size[1], size[2]);
    return true;
}

/* 32-bit pointer, 64-bit pointer, value */
static bool write_value(const argument_list a)
{
    if (a[0]) {
        STORE((u32 *)host_address(a[0]), (u32)a[2]);
    } else {
        STORE((u64 *)host_address(a[1]), a[2]);
    }
    return true;
}

/* 32-bit pointer, 64-bit pointer, value, condition, mask */
static bool value_is_reached(const argument_list a)
{
    enum { NOT_LESS, EQUAL, ANY_BIT_SET, ANY_BIT_CLEAR };
    u64 mask = a[0] ? (u32)a[4] : a[4];
    u64 wanted = a[0] ? (u32)a[2] : a[2];
    u64 value = (a[0] ? LOAD((u32 *)host_address(a[0])) : LOAD((u64 *)host_address(a[1]))) & mask;
    switch (a[3]) {
    case NOT_LESS:
        return value >= wanted;
    case EQUAL:
        return value == wanted;
    case ANY_BIT_SET:
        return (value & wanted) != 0;
    default:
        return (~(value | wanted) & mask) != 0;
    }
}

/* These prepare state that only GPU code would read. */
static bool has_no_visible_effect(const argument_list a)
{
    (void)a;
    return true;
}

/* HIP has changed the arguments of a kernel several times, and each time their number. */
static const struct {
    const char *name;
    u32 argument_count; /* 0: any */
    bool (*run)(const argument_list);
} hip_blits[] = {
    {"copyBuffer", 6, copy_words},               /* to 6.0 */
    {"copyBuffer", 9, copy_from_offsets},        /* 6.1 */
    {"copyBuffer", 7, copy_bytes},               /* from 6.2 */
    {"copyBuffer", 8, copy_bytes},               /* 7 */
    {"fillBuffer", 6, fill_unaligned},           /* 5 */
    {"fillBufferAligned", 8, fill_by_count},     /* to 6.0 */
    {"fillBufferAligned", 10, fill_from_offset}, /* 6.1 */
    {"fillBufferAligned", 6, fill_to_end},       /* from 6.2 */
    {"fillBufferAligned", 7, fill_to_end},       /* 7 */
    {"fillBufferAligned2D", 10, fill_rows},
    {"copyBufferAligned", 6, copy_elements},
    {"copyBufferRect", 5, copy_box},
    {"copyBufferRectAligned", 5, copy_box},
    {"streamOpsWrite", 0, write_value},
    {"streamOpsWait", 5, value_is_reached},
    {"initHeap", 0, has_no_visible_effect},
    {"gwsInit", 0, has_no_visible_effect},
};

enum blit_result run_hip_blit(const struct kernel *kernel, const u8 *arguments)
{
    argument_list values = {0};
    for (u32 i = 0; i < kernel->argument_count; i++) {
        const u8 *argument = arguments + kernel->arguments[i].offset;
        if (kernel->arguments[i].bytes > sizeof(u64)) {
            values[i] = (uintptr_t)argument;
        } else {
            memcpy(&values[i], argument, kernel->arguments[i].bytes);
        }
    }
    for (size_t i = 0; i < COUNT(hip_blits); i++) {
        u32 count = hip_blits[i].argument_count;
        if (strcmp(hip_blits[i].name, kernel->blit_name) == 0 && (count == 0 || count == kernel->argument_count)) {
            return hip_blits[i].run(values) ? BLIT_DONE : BLIT_WAITING;
        }
    }
    return BLIT_UNKNOWN;
}

/* ROCr's three kernels have no names. Each takes the starts of its phases, then the ends, and last
 * its number of work items. The slot for the arguments is reused, so what follows them is stale. */
enum blit_result run_rocr_blit(const u8 *arguments, u32 work_items)
{
    u64 a[11];
    if (!arguments) {
        return BLIT_UNKNOWN;
    }
    memcpy(a, arguments, 4 * sizeof(u64));
    if (a[3] >> 32 == work_items && a[0] <= a[1] && a[1] <= a[2]) {
        transfer_fill(a[0], a[2] - a[0], &a[3], sizeof(u32));
        return BLIT_DONE;
    }
    memcpy(a, arguments, sizeof a);
    u32 ends = (a[0] ^ a[1]) % sizeof(u32) == 0 ? 8 : 4;
    if ((u32)a[ends + 2] == work_items && a[ends] - a[0] == a[ends + 1] - a[1]) {
        transfer_copy(a[1], a[0], a[ends] - a[0]);
        return BLIT_DONE;
    }
    return BLIT_UNKNOWN;
}
