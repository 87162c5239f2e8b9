#include "size.h"

/* The unit's size in bytes, or 0 where none is written. */
static uint64_t take_unit(const char **cursor)
{
    static const char prefixes[] = "kmgt";
    uint64_t unit_bytes = 0;
    for (unsigned i = 0; prefixes[i] && !unit_bytes; i++)
        if (vgpu_lower(**cursor) == prefixes[i])
            unit_bytes = KIB << (10 * i);
    if (unit_bytes && vgpu_lower(*++*cursor) == 'i')
        ++*cursor;
    if (vgpu_lower(**cursor) != 'b')
        return unit_bytes;
    ++*cursor;
    return unit_bytes ? unit_bytes : 1;
}

/* From the last digit to the first, which is exact for any number of digits. */
static uint64_t fraction_of(uint64_t unit_bytes, const char *first_digit, const char *end)
{
    uint64_t bytes = 0;
    while (end != first_digit)
        bytes = (bytes + vgpu_digit(*--end) * unit_bytes) / 10;
    return bytes;
}

enum vgpu_size_result vgpu_size_parse(const char *string, uint64_t *bytes)
{
    *bytes = 0;
    const char *cursor = vgpu_skip_spaces(string ? string : "");
    if (!*cursor)
        return VGPU_SIZE_UNSET;

    uint64_t whole, decimals = 0;
    bool has_digits = vgpu_take_number(&cursor, 10, &whole);
    const char *first_decimal = cursor;
    if (*cursor == '.') {
        first_decimal = ++cursor;
        has_digits |= vgpu_take_number(&cursor, 10, &decimals);
    }
    const char *number_end = cursor;
    cursor = vgpu_skip_spaces(cursor);
    uint64_t written_unit_bytes = take_unit(&cursor);
    if (!has_digits || *vgpu_skip_spaces(cursor))
        return VGPU_SIZE_MALFORMED;
    if (!whole && !decimals) {
        *bytes = VGPU_UNLIMITED;
        return VGPU_SIZE_WHOLE_GPU;
    }

    uint64_t unit_bytes = written_unit_bytes ? written_unit_bytes : 1;
    if (whole > VGPU_MAX_SIZE_BYTES / unit_bytes)
        return VGPU_SIZE_TOO_LARGE;
    uint64_t total_bytes = whole * unit_bytes + fraction_of(unit_bytes, first_decimal, number_end);
    if (total_bytes > VGPU_MAX_SIZE_BYTES)
        return VGPU_SIZE_TOO_LARGE;
    if (total_bytes < (written_unit_bytes ? 1 : VGPU_MIN_LIMIT_BYTES))
        return VGPU_SIZE_TOO_SMALL;
    *bytes = total_bytes;
    return VGPU_SIZE_OK;
}

const char *vgpu_size_problem(enum vgpu_size_result result)
{
    switch (result) {
    case VGPU_SIZE_TOO_SMALL:
        return "is too small to start the ROCm runtime";
    case VGPU_SIZE_TOO_LARGE:
        return "is more than 16 TiB";
    default:
        return "is not a size";
    }
}

void vgpu_size_hint(const char *string, char *hint, size_t capacity)
{
    struct vgpu_text text = vgpu_text_in(hint, capacity);
    const char *start = vgpu_skip_spaces(string), *end = start;
    while (vgpu_digit(*end) < 10 || *end == '.')
        end++;
    uint64_t bytes, whole;
    if (vgpu_size_parse(string, &bytes) != VGPU_SIZE_TOO_SMALL || *vgpu_skip_spaces(end)) {
        vgpu_text_format(&text, "write a number and a unit, such as 16G or 4096M");
        return;
    }
    const char *cursor = start;
    vgpu_take_number(&cursor, 10, &whole);
    vgpu_text_format(&text, "a bare number is bytes; did you mean ");
    vgpu_text_append(&text, start, (size_t)(end - start));
    /* No GPU has 500 GiB, and few slices have under 500 MiB. */
    vgpu_text_format(&text, whole < 500 ? "G?" : "M?");
}

struct vgpu_size_text vgpu_size_text(uint64_t bytes)
{
    static const char units[][6] = {"bytes", "KiB", "MiB", "GiB", "TiB"};
    size_t power = 0;
    while (power + 1 < COUNT_OF(units) && bytes >> 10 * (power + 1))
        power++;
    uint64_t whole = bytes >> 10 * power, hundredths = (bytes - (whole << 10 * power)) * 100 >> 10 * power;
    struct vgpu_size_text result;
    struct vgpu_text text = vgpu_text_in(result.text, sizeof result.text);
    vgpu_text_format(&text, "%lu", whole);
    if (hundredths)
        vgpu_text_format(&text, hundredths % 10 ? ".%lu%lu" : ".%lu", hundredths / 10, hundredths % 10);
    vgpu_text_format(&text, " %s", units[power]);
    return result;
}
