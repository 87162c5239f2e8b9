#include "text.h"

enum { QUOTED_BYTES = 200 };

struct vgpu_text vgpu_text_in(char *buffer, size_t capacity)
{
    buffer[0] = '\0';
    return (struct vgpu_text){.start = buffer, .capacity = capacity};
}

void vgpu_text_append(struct vgpu_text *text, const char *part, size_t length)
{
    size_t room = text->capacity - 1 - text->length;
    if (length > room) {
        length = room;
        text->overflowed = true;
    }
    for (size_t i = 0; i < length; i++)
        text->start[text->length++] = part[i];
    text->start[text->length] = '\0';
}

static void append_number(struct vgpu_text *text, uint64_t value, unsigned base)
{
    char digits[20];
    size_t first = sizeof digits;
    do {
        digits[--first] = "0123456789abcdef"[value % base];
        value /= base;
    } while (value);
    vgpu_text_append(text, digits + first, sizeof digits - first);
}

static void append_quoted(struct vgpu_text *text, const char *string)
{
    size_t i = 0;
    for (; string[i] && i < QUOTED_BYTES; i++) {
        unsigned char c = (unsigned char)string[i];
        bool is_c1_control = c == 0xc2 && ((unsigned char)string[i + 1] & 0xe0) == 0x80;
        vgpu_text_append(text, c < ' ' || c == 0x7f || is_c1_control ? "?" : string + i, 1);
        i += is_c1_control;
    }
    if (string[i])
        vgpu_text_append(text, "...", 3);
}

/* NOLINTBEGIN(clang-analyzer-valist.Uninitialized): a false alarm when several files are checked in one run */
void vgpu_text_vformat(struct vgpu_text *text, const char *format, __builtin_va_list arguments)
{
    while (*format) {
        const char *rest;
        if ((rest = vgpu_after(format, "%s"))) {
            const char *string = __builtin_va_arg(arguments, const char *);
            vgpu_text_append(text, string, vgpu_length(string));
        } else if ((rest = vgpu_after(format, "%q"))) {
            append_quoted(text, __builtin_va_arg(arguments, const char *));
        } else if ((rest = vgpu_after(format, "%lu")) || (rest = vgpu_after(format, "%lx"))) {
            append_number(text, __builtin_va_arg(arguments, uint64_t), format[2] == 'x' ? 16 : 10);
        } else {
            vgpu_text_append(text, format, 1);
            rest = format + 1;
        }
        format = rest;
    }
}
/* NOLINTEND(clang-analyzer-valist.Uninitialized) */

void vgpu_text_format(struct vgpu_text *text, const char *format, ...)
{
    __builtin_va_list arguments;
    __builtin_va_start(arguments, format);
    vgpu_text_vformat(text, format, arguments);
    __builtin_va_end(arguments);
}

size_t vgpu_length(const char *string)
{
    size_t length = 0;
    while (string[length])
        length++;
    return length;
}

const char *vgpu_after(const char *string, const char *prefix)
{
    for (; *prefix; prefix++, string++)
        if (*string != *prefix)
            return NULL;
    return string;
}

bool vgpu_equal(const char *a, const char *b)
{
    const char *rest = vgpu_after(a, b);
    return rest && !*rest;
}

bool vgpu_take_number(const char **cursor, unsigned base, uint64_t *value)
{
    const char *start = *cursor;
    *value = 0;
    for (; vgpu_digit(**cursor) < base; ++*cursor)
        if (__builtin_mul_overflow(*value, base, value) || __builtin_add_overflow(*value, vgpu_digit(**cursor), value))
            *value = UINT64_MAX;
    return *cursor != start;
}

uint64_t vgpu_hash(const char *string)
{
    if (!string || !*string)
        return 0;
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (; *string; string++)
        hash = (hash ^ (unsigned char)*string) * UINT64_C(0x100000001b3);
    return hash ? hash : 1;
}
