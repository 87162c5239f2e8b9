/* Reads a kernel's argument list from a code object's metadata, which is a MessagePack document. */
#include "engine.h"

enum item_kind { NUMBER, TEXT, ARRAY, MAP };

struct reader {
    const u8 *next, *end;
};

struct item {
    enum item_kind kind;
    u64 value; /* a number, the length of a text, or a count of elements or of pairs */
    const u8 *text;
};

/* Past the end everything reads as zero, so a damaged document only ends early. */
static u64 big_endian(struct reader *reader, u32 bytes)
{
    u64 value = 0;
    for (u32 i = 0; i < bytes && reader->next < reader->end; i++) {
        value = value << 8 | *reader->next++;
    }
    return value;
}

static struct item read_item(struct reader *reader)
{
    u32 tag = (u32)big_endian(reader, 1);
    struct item item = {.kind = NUMBER, .value = tag};
    if (tag >= 0x80 && tag <= 0x9f) {
        item = (struct item){.kind = tag < 0x90 ? MAP : ARRAY, .value = tag & 0xf};
    } else if (tag >= 0xa0 && tag <= 0xbf) {
        item = (struct item){.kind = TEXT, .value = tag & 0x1f};
    } else if (tag >= 0xcc && tag <= 0xd3) {
        item.value = big_endian(reader, 1U << (tag & 3));
    } else if (tag >= 0xd9 && tag <= 0xdb) {
        item = (struct item){.kind = TEXT, .value = big_endian(reader, 1U << (tag - 0xd9))};
    } else if (tag >= 0xdc && tag <= 0xdf) {
        item = (struct item){.kind = tag < 0xde ? ARRAY : MAP, .value = big_endian(reader, tag & 1 ? 4 : 2)};
    }
    if (item.kind != NUMBER) {
        item.value = smaller(item.value, (u64)(reader->end - reader->next));
    }
    if (item.kind == TEXT) {
        item.text = reader->next;
        reader->next += item.value;
    }
    return item;
}

static void skip_value(struct reader *reader)
{
    for (u64 left = 1; left > 0 && reader->next < reader->end; left--) {
        struct item item = read_item(reader);
        left += (item.kind == ARRAY ? item.value : 0) + (item.kind == MAP ? 2 * item.value : 0);
    }
}

static bool text_starts_with(struct item item, const char *prefix)
{
    return item.kind == TEXT && item.value >= strlen(prefix) && memcmp(item.text, prefix, strlen(prefix)) == 0;
}

static bool text_is(struct item item, const char *text)
{
    return text_starts_with(item, text) && item.value == strlen(text);
}

/* The value of `key` in the map at `map`; `value` is left at its elements, if it has any. */
static struct item look_up(struct reader map, const char *key, struct reader *value)
{
    struct item header = read_item(&map);
    for (u64 i = 0; header.kind == MAP && i < header.value; i++) {
        if (text_is(read_item(&map), key)) {
            *value = map;
            return read_item(value);
        }
        skip_value(&map);
    }
    *value = map;
    return (struct item){.kind = NUMBER};
}

static void read_arguments(struct reader description, struct kernel *kernel)
{
    struct reader argument;
    struct reader unused;
    u64 count = look_up(description, ".args", &argument).value;
    for (u64 i = 0; i < count && kernel->argument_count < MAX_ARGUMENTS; i++, skip_value(&argument)) {
        if (!text_starts_with(look_up(argument, ".value_kind", &unused), "hidden_")) {
            kernel->arguments[kernel->argument_count].offset = (u32)look_up(argument, ".offset", &unused).value;
            kernel->arguments[kernel->argument_count].bytes = (u32)look_up(argument, ".size", &unused).value;
            kernel->argument_count++;
        }
    }
}

void read_argument_list(const u8 *metadata, u64 bytes, const char *symbol, struct kernel *kernel)
{
    struct reader description;
    struct reader unused;
    u64 count = look_up((struct reader){metadata, metadata + bytes}, "amdhsa.kernels", &description).value;
    for (u64 i = 0; i < count; i++, skip_value(&description)) {
        if (text_is(look_up(description, ".symbol", &unused), symbol)) {
            read_arguments(description, kernel);
            return;
        }
    }
}
