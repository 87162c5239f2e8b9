/* Set arithmetic on masks, and the hardware's rules for them. */
#include "mask.h"

struct vgpu_mask vgpu_mask_first(uint32_t count)
{
    struct vgpu_mask mask = {0};
    for (uint32_t bit = 0; bit < count && bit < VGPU_MASK_BITS; bit++)
        vgpu_mask_add(&mask, bit);
    return mask;
}

struct vgpu_mask vgpu_mask_common(const struct vgpu_mask *a, const struct vgpu_mask *b)
{
    struct vgpu_mask common;
    for (size_t i = 0; i < COUNT_OF(common.words); i++)
        common.words[i] = a->words[i] & b->words[i];
    return common;
}

struct vgpu_mask vgpu_mask_union(const struct vgpu_mask *a, const struct vgpu_mask *b)
{
    struct vgpu_mask both;
    for (size_t i = 0; i < COUNT_OF(both.words); i++)
        both.words[i] = a->words[i] | b->words[i];
    return both;
}

bool vgpu_mask_contains(const struct vgpu_mask *whole, const struct vgpu_mask *part)
{
    for (size_t i = 0; i < COUNT_OF(part->words); i++)
        if (part->words[i] & ~whole->words[i])
            return false;
    return true;
}

bool vgpu_mask_equal(const struct vgpu_mask *a, const struct vgpu_mask *b)
{
    return vgpu_mask_contains(a, b) && vgpu_mask_contains(b, a);
}

bool vgpu_mask_is_empty(const struct vgpu_mask *mask)
{
    return vgpu_mask_contains(&(struct vgpu_mask){0}, mask);
}

uint32_t vgpu_mask_count(const struct vgpu_mask *mask)
{
    uint32_t count = 0;
    for (size_t i = 0; i < COUNT_OF(mask->words); i++)
        for (uint32_t word = mask->words[i]; word; word &= word - 1)
            count++;
    return count;
}

uint32_t vgpu_mask_checksum(const struct vgpu_mask *mask)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < COUNT_OF(mask->words); i++) {
        hash = (hash ^ mask->words[i]) * UINT64_C(0x9e3779b97f4a7c15);
        hash ^= hash >> 32;
    }
    return (uint32_t)hash | 1;
}

/* The first set bit among from, from + stride, ..., or VGPU_MASK_BITS. */
static uint64_t first_set(const struct vgpu_mask *mask, uint64_t from, uint32_t stride)
{
    for (uint64_t bit = from; bit < VGPU_MASK_BITS; bit += stride)
        if (vgpu_mask_has(mask, bit))
            return bit;
    return VGPU_MASK_BITS;
}

static struct vgpu_mask whole_pairs(const struct vgpu_mask *mask)
{
    struct vgpu_mask pairs;
    for (size_t i = 0; i < COUNT_OF(pairs.words); i++) {
        uint32_t lower_halves = mask->words[i] & mask->words[i] >> 1 & UINT32_C(0x55555555);
        pairs.words[i] = lower_halves | lower_halves << 1;
    }
    return pairs;
}

enum vgpu_mask_result vgpu_mask_check(const struct vgpu_mask *cus, const struct vgpu_geometry *geometry)
{
    if (!vgpu_mask_count(cus))
        return VGPU_MASK_EMPTY;
    if (first_set(cus, geometry->cu_count, 1) < VGPU_MASK_BITS)
        return VGPU_MASK_BEYOND_GPU;
    struct vgpu_mask pairs = whole_pairs(cus);
    if (geometry->paired && vgpu_mask_count(&pairs) != vgpu_mask_count(cus))
        return VGPU_MASK_SPLIT_PAIR;
    for (uint32_t xcd = 0; xcd < geometry->xcd_count; xcd++)
        if (first_set(cus, xcd, geometry->xcd_count) == VGPU_MASK_BITS)
            return VGPU_MASK_OPEN_XCD;
    return VGPU_MASK_OK;
}

static void add_with_partner(struct vgpu_mask *cus, uint64_t bit, const struct vgpu_geometry *geometry)
{
    vgpu_mask_add(cus, bit);
    if (geometry->paired)
        vgpu_mask_add(cus, bit ^ 1);
}

void vgpu_mask_confine(struct vgpu_mask *cus, const struct vgpu_mask *within, const struct vgpu_geometry *geometry)
{
    *cus = vgpu_mask_common(cus, within);
    uint64_t lowest = first_set(cus, 0, 1);
    if (lowest == VGPU_MASK_BITS) {
        *cus = *within;
        return;
    }
    if (geometry->paired) {
        *cus = whole_pairs(cus);
        if (!vgpu_mask_count(cus))
            add_with_partner(cus, lowest, geometry);
    }
    uint32_t stride = geometry->xcd_count;
    for (uint32_t xcd = 0; xcd < stride && xcd < VGPU_MASK_BITS; xcd++) {
        if (first_set(cus, xcd, stride) < VGPU_MASK_BITS)
            continue;
        /* Stay beside the CUs that were asked for, so that neighbouring masks overlap as little as they can. */
        uint64_t bit = first_set(within, lowest - lowest % stride + xcd, stride);
        add_with_partner(cus, bit < VGPU_MASK_BITS ? bit : first_set(within, xcd, stride), geometry);
    }
}

struct vgpu_mask vgpu_mask_translate(const struct vgpu_mask *relative, const struct vgpu_mask *within)
{
    struct vgpu_mask cus = {0};
    for (uint32_t bit = 0, rank = 0; bit < VGPU_MASK_BITS; bit++)
        if (vgpu_mask_has(within, bit) && vgpu_mask_has(relative, rank++))
            vgpu_mask_add(&cus, bit);
    return cus;
}
