#include "image.h"

#include "text.h"

struct elf_dynamic *image_entry(const struct image *image, int64_t tag)
{
    for (struct elf_dynamic *entry = image->object->dynamic; entry && entry->tag; entry++)
        if (entry->tag == tag)
            return entry;
    return NULL;
}

/* glibc has added the base to these entries already, except where the dynamic section is read-only (the vDSO). An
 * address may lie below the base, if it is a copy of ours, but only an offset is as small as the object. */
static void *address_of(const struct image *image, uint64_t value)
{
    uintptr_t base = image->object->base;
    return (void *)(value < base && value <= UINT32_MAX ? base + value : value);
}

void *image_table(const struct image *image, int64_t tag)
{
    const struct elf_dynamic *entry = image_entry(image, tag);
    return entry && entry->value ? address_of(image, entry->value) : NULL;
}

void image_move_table(const struct image *image, int64_t tag, const void *table)
{
    image_entry(image, tag)->value = (uintptr_t)table;
}

bool image_open(struct image *image, const struct loaded_object *object)
{
    *image = (struct image){.object = object};
    for (const struct elf_dynamic *entry = object->dynamic; entry && entry->tag; entry++) {
        if (entry->tag == TAG_STRINGS)
            image->strings = address_of(image, entry->value);
        else if (entry->tag == TAG_SYMBOLS)
            image->symbols = address_of(image, entry->value);
        else if (entry->tag == TAG_GNU_HASH)
            image->gnu_hash = address_of(image, entry->value);
        else if (entry->tag == TAG_HASH)
            image->hash = address_of(image, entry->value);
    }
    const uint32_t *table = image->gnu_hash ? image->gnu_hash : image->hash;
    return image->strings && image->symbols && table && table[0];
}

struct gnu_table {
    uint32_t bucket_count, first_symbol;
    const uint32_t *buckets, *chains;
};

static struct gnu_table gnu_table(const uint32_t *words)
{
    const uint32_t *buckets = words + 4 + 2 * (size_t)words[2];
    return (struct gnu_table){words[0], words[1], buckets, buckets + words[0]};
}

size_t image_symbol_count(const struct image *image)
{
    if (!image->gnu_hash)
        return image->hash[1];
    struct gnu_table table = gnu_table(image->gnu_hash);
    size_t last = 0;
    for (uint32_t i = 0; i < table.bucket_count; i++)
        if (table.buckets[i] > last)
            last = table.buckets[i];
    if (!last)
        return table.first_symbol;
    while (!(table.chains[last - table.first_symbol] & 1))
        last++;
    return last + 1;
}

static bool defines(const struct image *image, uint32_t index, const char *name, const struct elf_symbol *last)
{
    enum { FUNCTION = 2 };
    const struct elf_symbol *symbol = &image->symbols[index];
    return symbol->section && (symbol->info & 15) == FUNCTION && symbol != last &&
           vgpu_equal(image->strings + symbol->name, name);
}

static struct elf_symbol *find_by_gnu_hash(const struct image *image, const char *name, const struct elf_symbol *last)
{
    uint32_t hash = image_gnu_hash(name, vgpu_length(name));
    if (!image_may_define(image, hash))
        return NULL;

    struct gnu_table table = gnu_table(image->gnu_hash);
    uint32_t index = last ? (uint32_t)(last - image->symbols) : table.buckets[hash % table.bucket_count];
    for (; index; index++) {
        uint32_t chained = table.chains[index - table.first_symbol];
        if ((chained | 1) == (hash | 1) && defines(image, index, name, last))
            return &image->symbols[index];
        if (chained & 1)
            break;
    }
    return NULL;
}

static struct elf_symbol *find_by_hash(const struct image *image, const char *name, const struct elf_symbol *last)
{
    uint32_t hash = 0;
    for (const char *c = name; *c; c++) {
        hash = (hash << 4) + (unsigned char)*c;
        hash = (hash ^ (hash & 0xf0000000) >> 24) & 0x0fffffff;
    }
    const uint32_t *buckets = image->hash + 2, *chains = buckets + image->hash[0];
    for (uint32_t index = last ? (uint32_t)(last - image->symbols) : buckets[hash % image->hash[0]]; index;
         index = chains[index])
        if (defines(image, index, name, last))
            return &image->symbols[index];
    return NULL;
}

struct elf_symbol *image_find(const struct image *image, const char *name, const struct elf_symbol *last)
{
    return image->gnu_hash ? find_by_gnu_hash(image, name, last) : find_by_hash(image, name, last);
}

void *image_function(const struct image *image, const char *name)
{
    const struct elf_symbol *symbol = image_find(image, name, NULL);
    return symbol ? (void *)(image->object->base + symbol->value) : NULL;
}
