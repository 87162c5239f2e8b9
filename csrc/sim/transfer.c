/* Copies and fills. Large ones of zeros write nothing, so that unused VRAM stays free for the host. */
#include "driver.h"
#include "engine.h"

#define LARGE_BYTES MIB

static bool is_zero(const u8 *bytes, u64 count)
{
    return bytes[0] == 0 && memcmp(bytes, bytes + 1, count - 1) == 0;
}

void transfer_copy(u64 to, u64 from, u64 bytes)
{
    u8 *target = host_address(to);
    const u8 *source = host_address(from);
    if (bytes < LARGE_BYTES) {
        memmove(target, source, bytes);
        return;
    }
    engine_expect_long_work();
    for (u64 done = 0; done < bytes; done += PAGE_BYTES) {
        u64 count = smaller(PAGE_BYTES, bytes - done);
        if (!is_zero(source + done, count) || !is_zero(target + done, count)) {
            memmove(target + done, source + done, count);
        }
    }
}

void transfer_box(struct box_side to, struct box_side from, u64 width_bytes, u64 rows, u64 slices)
{
    for (u64 slice = 0; slice < slices; slice++) {
        for (u64 row = 0; row < rows; row++) {
            transfer_copy(to.address + slice * to.slice_bytes + row * to.row_bytes,
                          from.address + slice * from.slice_bytes + row * from.row_bytes, width_bytes);
        }
    }
}

/* Zeroes whole pages by giving them back: a hole in a buffer's file, or fresh anonymous memory. */
static bool discard_pages(u64 address, u64 bytes)
{
    struct buffer buffer;
    if (madvise(pointer_to(address), bytes, MADV_REMOVE) == 0) {
        return true;
    }
    return buffers_find(address, &buffer) && buffer.anonymous && address + bytes <= buffer.address + buffer.bytes &&
           madvise(pointer_to(address), bytes, MADV_DONTNEED) == 0;
}

static bool zero_sparsely(u8 *target, u64 bytes)
{
    u64 start = (uintptr_t)target;
    u64 head = round_up(start, PAGE_BYTES) - start;
    u64 tail = (start + bytes) % PAGE_BYTES;
    if (!discard_pages(start + head, bytes - head - tail)) {
        return false;
    }
    memset(target, 0, head);
    memset(target + bytes - tail, 0, tail);
    return true;
}

void transfer_fill(u64 to, u64 bytes, const void *pattern, u64 pattern_bytes)
{
    u8 *target = host_address(to);
    if (pattern_bytes == 0) {
        return;
    }
    if (bytes >= LARGE_BYTES) {
        engine_expect_long_work();
        if (is_zero(pattern, pattern_bytes) && zero_sparsely(target, bytes)) {
            return;
        }
    }
    u64 done = smaller(pattern_bytes, bytes);
    memcpy(target, pattern, done);
    while (done < bytes) {
        u64 count = smaller(done, bytes - done);
        memcpy(target + done, target, count);
        done += count;
    }
}
