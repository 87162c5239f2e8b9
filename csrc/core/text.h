/* Strings without libc. */
#ifndef VGPU_TEXT_H
#define VGPU_TEXT_H

#include "sys.h"

/* A string being built in a caller's buffer. It is always terminated; what does not fit is dropped. */
struct vgpu_text {
    char *start;
    size_t capacity, length;
    bool overflowed;
};

struct vgpu_text vgpu_text_in(char *buffer, size_t capacity);
void vgpu_text_append(struct vgpu_text *text, const char *part, size_t length);

/* Takes %s; %q, a string from outside, shortened and with control characters replaced; %lu; and %lx. */
void vgpu_text_format(struct vgpu_text *text, const char *format, ...);
void vgpu_text_vformat(struct vgpu_text *text, const char *format, __builtin_va_list arguments);

size_t vgpu_length(const char *string);
bool vgpu_equal(const char *a, const char *b);

/* What follows `prefix` in `string`, or NULL if it does not start so. */
const char *vgpu_after(const char *string, const char *prefix);

/* Reads digits and advances past them. Saturates. False if there is no digit. */
bool vgpu_take_number(const char **cursor, unsigned base, uint64_t *value);

/* FNV-1a. Only NULL and the empty string give 0, so that unset and empty compare equal. */
uint64_t vgpu_hash(const char *string);

static inline bool vgpu_is_space(char c)
{
    return c == ' ' || (c >= '\t' && c <= '\r');
}

static inline const char *vgpu_skip_spaces(const char *cursor)
{
    while (vgpu_is_space(*cursor))
        cursor++;
    return cursor;
}

static inline int vgpu_lower(char c)
{
    return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c;
}

/* 16 if `c` is no hexadecimal digit. */
static inline unsigned vgpu_digit(char c)
{
    int lower = vgpu_lower(c);
    if (lower >= '0' && lower <= '9')
        return (unsigned)(lower - '0');
    return lower >= 'a' && lower <= 'f' ? (unsigned)(lower - 'a' + 10) : 16;
}

#endif
