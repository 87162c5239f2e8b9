/* The dynamic tables of an object that the loader has mapped and not yet relocated.
 *
 * The loader reads their addresses from the dynamic section at every use, and that section is still writable. So a
 * table is changed by editing a copy and pointing the section at it, which needs no writable text.
 */
#ifndef VGPU_IMAGE_H
#define VGPU_IMAGE_H

#include "sys.h"

struct elf_dynamic {
    int64_t tag;
    uint64_t value;
};

struct elf_symbol {
    uint32_t name;
    uint8_t info, other;
    uint16_t section;
    uint64_t value, size;
};

struct elf_relocation {
    uint64_t offset;
    uint32_t type, symbol;
    int64_t addend;
};

/* The public part of glibc's struct link_map. */
struct loaded_object {
    uintptr_t base;
    const char *path;
    struct elf_dynamic *dynamic;
    struct loaded_object *next, *previous;
};

enum {
    TAG_NEEDED = 1,
    TAG_PLT_RELOCATION_BYTES = 2,
    TAG_HASH = 4,
    TAG_STRINGS = 5,
    TAG_SYMBOLS = 6,
    TAG_RELOCATIONS = 7,
    TAG_RELOCATION_BYTES = 8,
    TAG_INIT = 12,
    TAG_SONAME = 14,
    TAG_PLT_RELOCATIONS = 23,
    TAG_FLAGS = 30,
    TAG_GNU_HASH = 0x6ffffef5,
};

struct image {
    const struct loaded_object *object;
    const char *strings;
    struct elf_symbol *symbols;
    const uint32_t *gnu_hash, *hash;
};

/* False if the object has no symbols to look up. */
bool image_open(struct image *image, const struct loaded_object *object);

struct elf_dynamic *image_entry(const struct image *image, int64_t tag);

/* The address that an entry holds, or NULL. */
void *image_table(const struct image *image, int64_t tag);
void image_move_table(const struct image *image, int64_t tag, const void *table);

size_t image_symbol_count(const struct image *image);

/* The function of this name that the object defines. Pass the last result to get its next version. */
struct elf_symbol *image_find(const struct image *image, const char *name, const struct elf_symbol *last);

/* Its address, or NULL. */
void *image_function(const struct image *image, const char *name);

__attribute__((always_inline)) static inline uint32_t image_gnu_hash(const char *name, size_t length)
{
    uint32_t hash = 5381;
#pragma GCC unroll 32
    for (size_t i = 0; i < length; i++)
        hash = hash * 33 + (unsigned char)name[i];
    return hash;
}

/* The Bloom filter turns away nearly every object, without touching more of its pages. */
static inline bool image_may_define(const struct image *image, uint32_t hash)
{
    const uint32_t *words = image->gnu_hash;
    if (!words)
        return true;
    uint64_t filter = ((const uint64_t *)(words + 4))[hash / 64 & (words[2] - 1)];
    return filter >> hash % 64 & filter >> (hash >> words[3] % 32) % 64 & 1;
}

/* For the questions that every object of every process is asked: the compiler works out the literal's hash. */
#define IMAGE_DEFINES(image, literal) \
    (image_may_define(image, image_gnu_hash(literal, sizeof(literal) - 1)) && image_find(image, literal, NULL))

#endif
