/* SDMA packets: the copy engine. Its pointers count bytes, and a packet never wraps around the ring. */
#include "driver.h"
#include "engine.h"

enum {
    OP_NOP = 0,
    OP_COPY = 1,
    OP_FENCE = 5,
    OP_TRAP = 6,
    OP_POLL = 8,
    OP_ATOMIC = 10,
    OP_FILL = 11,
    OP_TIMESTAMP = 13,
    OP_CACHE = 17,
};

#define COPY_BOX 4
#define POLLS_MEMORY (1U << 31)
#define COUNT_MASK 0x3fffffffU
#define FIRST_GFX_WITH_WIDE_BOXES 120000

static u64 wide(const u32 *words)
{
    return words[0] | (u64)words[1] << 32;
}

static u64 bits(u32 word, u32 first, u32 count)
{
    return (u64)word >> first & ((1ULL << count) - 1);
}

/* Five words: an address, x, the row pitch and the slice pitch. The runtime leaves y and z at zero. */
static struct box_side box_side(const u32 *words, u32 element_shift, bool wide_fields)
{
    u64 row = wide_fields ? bits(words[3], 16, 16) : bits(words[3], 13, 19);
    return (struct box_side){.address = wide(words) + (bits(words[2], 0, 14) << element_shift),
                             .row_bytes = (row + 1) << element_shift,
                             .slice_bytes = ((u64)words[4] + 1) << element_shift};
}

static void copy_box(const struct queue *queue, const u32 *words)
{
    bool wide_fields = this_machine()->gpus[queue->gpu].gfx_version >= FIRST_GFX_WITH_WIDE_BOXES;
    u32 shift = words[0] >> 29;
    transfer_box(box_side(&words[6], shift, wide_fields), box_side(&words[1], shift, wide_fields),
                 (bits(words[11], 0, 16) + 1) << shift, bits(words[11], 16, 16) + 1, bits(words[12], 0, 14) + 1);
}

/* Returns the packet's length in words, or 0 if it has to wait. */
static u32 execute(struct queue *queue, const u32 *words)
{
    switch (words[0] & 0xff) {
    case OP_NOP:
        return 1 + (u32)bits(words[0], 16, 14);
    case OP_COPY:
        if (bits(words[0], 8, 8) == COPY_BOX) {
            copy_box(queue, words);
            return 13;
        }
        transfer_copy(wide(&words[5]), wide(&words[3]), (u64)(words[1] & COUNT_MASK) + 1);
        return 7;
    case OP_FENCE:
        STORE((u32 *)host_address(wide(&words[1])), words[3]);
        return 4;
    case OP_TRAP:
        event_fire(words[1]);
        return 2;
    case OP_POLL:
        if ((words[0] & POLLS_MEMORY) && (LOAD((u32 *)host_address(wide(&words[1]))) & words[4]) != words[3]) {
            return 0;
        }
        return 6;
    case OP_ATOMIC:
        FETCH_ADD((u64 *)host_address(wide(&words[1])), wide(&words[3]));
        return 8;
    case OP_FILL:
        transfer_fill(wide(&words[1]), (u64)(words[4] & COUNT_MASK & ~3U) + 4, &words[3], sizeof(u32));
        return 5;
    case OP_TIMESTAMP:
        STORE((u64 *)host_address(wide(&words[1])), now_ns());
        return 3;
    case OP_CACHE:
        return 5;
    default:
        /* Its length is unknown too, so going on would run its operands as packets. */
        warn("the SDMA packet %#x is not simulated (set HSA_ENABLE_SDMA=0)", words[0]);
        abort();
    }
}

bool sdma_step(struct queue *queue)
{
    u64 position = LOAD(queue->read_pointer);
    u32 length = execute(queue, (const u32 *)(queue->ring + position % queue->ring_bytes));
    if (length > 0) {
        FETCH_ADD(&LOAD(&queue->work)->packets, 1);
        STORE(queue->read_pointer, position + length * sizeof(u32));
    }
    return length > 0;
}
