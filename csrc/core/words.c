#include "words.h"

#include "region.h"

bool vgpu_is_word(const char *value, const char *word)
{
    for (value = vgpu_skip_spaces(value); *word; value++, word++)
        if (vgpu_lower(*value) != *word)
            return false;
    return !*vgpu_skip_spaces(value);
}

bool vgpu_parse_number(const char *value, uint64_t *number)
{
    const char *cursor = vgpu_skip_spaces(value);
    return vgpu_take_number(&cursor, 10, number) && !*vgpu_skip_spaces(cursor);
}

bool vgpu_parse_switch(const char *value, bool *is_on)
{
    static const char off_then_on[][6] = {"0", "1", "false", "true", "no", "yes", "off", "on"};
    for (size_t i = 0; i < COUNT_OF(off_then_on); i++)
        if (vgpu_is_word(value, off_then_on[i])) {
            *is_on = i % 2;
            return true;
        }
    return false;
}

bool vgpu_parse_priority(const char *value, uint32_t *priority)
{
    uint64_t number = 0;
    if (!vgpu_parse_number(value, &number))
        return false;
    *priority = number ? VGPU_PRIORITY_LOW : VGPU_PRIORITY_HIGH;
    return true;
}
