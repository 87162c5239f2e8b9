/* Values of one word or one number, with any spaces around them. The parsers return false for any other text. */
#ifndef VGPU_WORDS_H
#define VGPU_WORDS_H

#include "text.h"

/* `word` is in lower case, and `value` may be in any. */
bool vgpu_is_word(const char *value, const char *word);

bool vgpu_parse_number(const char *value, uint64_t *number);

bool vgpu_parse_switch(const char *value, bool *is_on);

/* HAMi's numbers: 0 is high, and any other is low. */
bool vgpu_parse_priority(const char *value, uint32_t *priority);

#endif
