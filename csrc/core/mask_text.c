/* Reading and writing HSA_CU_MASK. As in ROCr, white space counts nowhere, not even inside a number. */
#include "mask.h"

static int peek(const char **cursor)
{
    *cursor = vgpu_skip_spaces(*cursor);
    return vgpu_lower(**cursor);
}

static bool take(const char **cursor, char wanted)
{
    if (peek(cursor) != wanted)
        return false;
    ++*cursor;
    return true;
}

static bool take_index(const char **cursor, uint64_t *index)
{
    bool found = false;
    for (*index = 0; peek(cursor) && vgpu_digit(**cursor) < 10; ++*cursor) {
        *index = min_u64(*index * 10 + vgpu_digit(**cursor), UINT32_MAX);
        found = true;
    }
    return found;
}

static enum vgpu_mask_result take_ranges(const char **cursor, struct vgpu_mask *set, enum vgpu_mask_result malformed,
                                         enum vgpu_mask_result repeated)
{
    do {
        uint64_t first, last;
        if (!take_index(cursor, &first))
            return malformed;
        last = first;
        if (take(cursor, '-') && !take_index(cursor, &last))
            return malformed;
        if (last < first)
            return VGPU_MASK_BACKWARDS;
        for (uint64_t bit = first; bit <= last && bit < VGPU_MASK_BITS; bit++) {
            if (vgpu_mask_has(set, bit))
                return repeated;
            vgpu_mask_add(set, bit);
        }
    } while (take(cursor, ',') && peek(cursor) && **cursor != ';' && **cursor != ':');
    return VGPU_MASK_OK;
}

static void take_hexadecimal(const char **cursor, struct vgpu_mask *set)
{
    const char *start = *cursor;
    while (peek(cursor) && vgpu_digit(**cursor) < 16)
        ++*cursor;
    uint64_t bit = 0;
    for (const char *digit = *cursor; digit != start;) {
        if (vgpu_is_space(*--digit))
            continue;
        for (unsigned i = 0; i < 4; i++, bit++)
            if (vgpu_digit(*digit) >> i & 1)
                vgpu_mask_add(set, bit);
    }
}

static enum vgpu_mask_result take_cus(const char **cursor, struct vgpu_mask *cus)
{
    *cus = (struct vgpu_mask){0};
    const char *digits = *cursor;
    if (take(&digits, '0') && take(&digits, 'x')) {
        *cursor = digits;
        take_hexadecimal(cursor, cus);
    } else {
        enum vgpu_mask_result result = take_ranges(cursor, cus, VGPU_MASK_BAD_CU_LIST, VGPU_MASK_REPEATED_CU);
        if (result)
            return result;
    }
    if (peek(cursor) && **cursor != ';')
        return VGPU_MASK_BAD_CU_LIST;
    return vgpu_mask_count(cus) ? VGPU_MASK_OK : VGPU_MASK_EMPTY;
}

enum vgpu_mask_result vgpu_mask_parse_list(const char *string, struct vgpu_mask *cus)
{
    enum vgpu_mask_result result = take_cus(&string, cus);
    return !result && *string ? VGPU_MASK_BAD_CU_LIST : result;
}

enum vgpu_mask_result vgpu_mask_parse(const char *string, uint32_t gpu_index, struct vgpu_mask *cus,
                                      struct vgpu_mask *gpus)
{
    *cus = *gpus = (struct vgpu_mask){0};
    for (const char *cursor = string ? string : ""; peek(&cursor); take(&cursor, ';')) {
        uint32_t named_before = vgpu_mask_count(gpus);
        bool had_wanted = vgpu_mask_has(gpus, gpu_index);
        enum vgpu_mask_result result = take_ranges(&cursor, gpus, VGPU_MASK_BAD_GPU_LIST, VGPU_MASK_REPEATED_GPU);
        if (result)
            return result;
        if (!take(&cursor, ':'))
            return VGPU_MASK_NO_COLON;
        if (vgpu_mask_count(gpus) == named_before)
            return VGPU_MASK_BAD_GPU_LIST;
        struct vgpu_mask set;
        if ((result = take_cus(&cursor, &set)))
            return result;
        if (!had_wanted && vgpu_mask_has(gpus, gpu_index))
            *cus = set;
    }
    return VGPU_MASK_OK;
}

void vgpu_mask_format(const struct vgpu_mask *cus, char *buffer, size_t capacity)
{
    struct vgpu_text text = vgpu_text_in(buffer, capacity);
    for (uint64_t bit = 0; bit < VGPU_MASK_BITS; bit++) {
        if (!vgpu_mask_has(cus, bit))
            continue;
        uint64_t first = bit;
        while (vgpu_mask_has(cus, bit + 1))
            bit++;
        vgpu_text_format(&text, first == bit ? "%s%lu" : "%s%lu-%lu", text.length ? "," : "", first, bit);
    }
}

const char *vgpu_mask_problem(enum vgpu_mask_result result)
{
    switch (result) {
    case VGPU_MASK_OK:
        break;
    case VGPU_MASK_NO_COLON:
        return "lacks the colon between a GPU index and its CUs";
    case VGPU_MASK_BAD_GPU_LIST:
        return "has a malformed GPU index";
    case VGPU_MASK_BAD_CU_LIST:
        return "has a malformed CU list";
    case VGPU_MASK_BACKWARDS:
        return "has a range that runs backwards";
    case VGPU_MASK_REPEATED_GPU:
        return "names a GPU twice";
    case VGPU_MASK_REPEATED_CU:
        return "names a CU twice";
    case VGPU_MASK_EMPTY:
        return "selects no CU";
    case VGPU_MASK_BEYOND_GPU:
        return "names CUs that the GPU does not have";
    case VGPU_MASK_SPLIT_PAIR:
        return "splits a CU pair, so the whole mask would be ignored";
    case VGPU_MASK_OPEN_XCD:
        return "has no CU on some XCD, which would then run unmasked";
    }
    return "is valid";
}
