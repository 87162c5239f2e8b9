#include "visible.h"

#include "region.h"

#define NO_GPU UINT64_MAX

/* "GPU-" and the leading digits of exactly one unique ID. An ID of zero cannot be selected. */
static uint64_t take_uuid(const char **cursor, const uint64_t *unique_ids, uint32_t gpu_count)
{
    for (const char *prefix = "gpu-"; *prefix; prefix++, ++*cursor)
        if (vgpu_lower(**cursor) != *prefix)
            return NO_GPU;
    const char *digits = *cursor;
    uint64_t leading, match = NO_GPU;
    if (!vgpu_take_number(cursor, 16, &leading) || *cursor - digits > 16)
        return NO_GPU;
    for (uint32_t i = 0; i < gpu_count; i++) {
        if (!unique_ids[i] || unique_ids[i] >> 4 * (16 - (*cursor - digits)) != leading)
            continue;
        if (match != NO_GPU)
            return NO_GPU;
        match = i;
    }
    return match;
}

/* ROCr calls strtol with base 0, so "010" is 8. */
static uint64_t take_index(const char **cursor)
{
    bool negative = **cursor == '-';
    *cursor += negative || **cursor == '+';
    unsigned base = **cursor == '0' ? 8 : 10;
    if (base == 8 && vgpu_lower((*cursor)[1]) == 'x') {
        base = 16;
        *cursor += 2;
    }
    uint64_t index;
    return vgpu_take_number(cursor, base, &index) && !(negative && index) ? index : NO_GPU;
}

uint32_t vgpu_visible_select(const char *string, const uint64_t *unique_ids, uint32_t gpu_count, uint32_t *selected)
{
    uint32_t count = 0;
    if (!string) {
        for (; count < gpu_count; count++)
            selected[count] = count;
        return count;
    }
    for (const char *cursor = string; count < gpu_count; cursor++) {
        cursor = vgpu_skip_spaces(cursor);
        uint64_t index = vgpu_lower(*cursor) == 'g' ? take_uuid(&cursor, unique_ids, gpu_count) : take_index(&cursor);
        cursor = vgpu_skip_spaces(cursor);
        if (index >= gpu_count || (*cursor && *cursor != ','))
            break;
        for (uint32_t i = 0; i < count; i++)
            if (selected[i] == index)
                return count;
        selected[count++] = (uint32_t)index;
        if (!*cursor)
            break;
    }
    return count;
}

/* Drops the indices that are not in `own`, and returns how many are left. */
static uint32_t keep_own(uint32_t *indices, uint32_t count, const uint32_t *own, uint32_t own_count)
{
    uint32_t kept = 0;
    for (uint32_t i = 0; i < count; i++)
        for (uint32_t place = 0; place < own_count; place++)
            if (own[place] == indices[i]) {
                indices[kept++] = own[place];
                break;
            }
    return kept;
}

uint32_t vgpu_visible_select_in_slice(const char *string, const uint64_t *unique_ids, uint32_t gpu_count,
                                      const uint32_t *own, uint32_t own_count, uint32_t *selected)
{
    uint64_t own_ids[VGPU_MAX_GPUS] = {0};
    uint32_t places[VGPU_MAX_GPUS];
    own_count = (uint32_t)min_u64(own_count, min_u64(gpu_count, VGPU_MAX_GPUS));
    for (uint32_t place = 0; place < own_count; place++)
        own_ids[place] = unique_ids[own[place]];
    uint32_t place_count = vgpu_visible_select(string, own_ids, own_count, places);

    uint32_t listed_count = vgpu_visible_select(string, unique_ids, gpu_count, selected);
    uint32_t count = keep_own(selected, listed_count, own, own_count);
    /* GPUs with no UUID of their own are exported by the machine's indices. */
    bool is_as_exported = listed_count == own_count && count == own_count;
    for (uint32_t i = 0; is_as_exported && i < count; i++)
        is_as_exported = selected[i] == own[i];
    if (is_as_exported || count > place_count)
        return count;
    for (uint32_t i = 0; i < place_count; i++)
        selected[i] = own[places[i]];
    return place_count;
}
