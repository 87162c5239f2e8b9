#include "patch.h"

#include "text.h"

enum { RELOCATE_ADDRESS = 1, RELOCATE_GOT = 6, RELOCATE_PLT = 7, RELOCATE_TLS_DESCRIPTOR = 36 };

static bool copy_symbols(struct library *library, struct image *image)
{
    size_t bytes = image_symbol_count(image) * sizeof *image->symbols;
    library->symbols = (struct table_copy){sys_map_zeros(bytes), bytes};
    library->has_failed |= !library->symbols.address;
    if (!library->symbols.address)
        return false;
    image->symbols = __builtin_memcpy(library->symbols.address, image->symbols, bytes);
    image_move_table(image, TAG_SYMBOLS, image->symbols);
    return true;
}

void patch_exports(struct library *library, struct image *image, const struct hook *hooks, size_t count)
{
    if (!library->symbols.address && !copy_symbols(library, image))
        return;
    uintptr_t base = image->object->base;
    for (const struct hook *hook = hooks; hook < hooks + count; hook++) {
        struct site *site;
        for (struct elf_symbol *symbol = NULL; (symbol = image_find(image, hook->name, symbol));)
            symbol->value = (uintptr_t)library_hook(library, hook, (void *)(base + symbol->value), &site) - base;
    }
}

/* Copies both relocation tables, with `added` after the first. In some objects the first includes the second, at its
 * end. */
static struct table_copy copy_relocations(const struct image *image, const struct elf_relocation *added)
{
    const char *plain = image_table(image, TAG_RELOCATIONS), *lazy = image_table(image, TAG_PLT_RELOCATIONS);
    struct elf_dynamic *plain_size = image_entry(image, TAG_RELOCATION_BYTES);
    size_t plain_bytes = plain ? plain_size->value : 0, added_bytes = added ? sizeof *added : 0;
    size_t lazy_bytes = lazy ? image_entry(image, TAG_PLT_RELOCATION_BYTES)->value : 0;
    if (plain && lazy && plain + plain_bytes == lazy + lazy_bytes)
        plain_bytes -= lazy_bytes;
    size_t bytes = plain_bytes + added_bytes + lazy_bytes;
    char *copy = sys_map_zeros(bytes);
    if (copy && plain) {
        image_move_table(image, TAG_RELOCATIONS, __builtin_memcpy(copy, plain, plain_bytes));
        plain_size->value = plain_bytes + added_bytes;
    }
    if (copy && added)
        __builtin_memcpy(copy + plain_bytes, added, added_bytes);
    if (copy && lazy)
        image_move_table(image, TAG_PLT_RELOCATIONS, __builtin_memcpy(copy + bytes - lazy_bytes, lazy, lazy_bytes));
    return (struct table_copy){copy, bytes};
}

static void note_import(struct library *library, const char *name, void *const *slot)
{
    if (vgpu_equal(name, "__errno_location"))
        library->errno_location = slot;
    else if (vgpu_equal(name, "getenv"))
        library->getenv = slot;
    else if (vgpu_equal(name, "open") || vgpu_equal(name, "open64") || vgpu_equal(name, "__open_2") ||
             vgpu_equal(name, "__open64_2"))
        library->open = slot;
}

/* The loader stores what it looks up in the site instead of the library's slot, which keeps our thunk. A lazy slot
 * starts out pointing at the stub that resolves it, so the site starts with the slot's value. */
static void *const *divert(struct library *library, const struct image *image, struct elf_relocation *relocation,
                           const struct hook *hook)
{
    void **slot = (void **)(image->object->base + relocation->offset);
    struct site *site;
    *slot = library_hook(library, hook, *slot, &site);
    if (!site)
        return slot;
    relocation->offset = (uintptr_t)&site->real - image->object->base;
    return &site->real;
}

/* Returns whether any relocation is for a hook. Only a copy of the table may be changed. */
static bool visit_imports(struct library *library, const struct image *image, const struct hook *hooks, size_t count,
                          struct elf_relocation *relocations, size_t bytes)
{
    bool any = false;
    for (struct elf_relocation *entry = relocations; entry < relocations + bytes / sizeof *entry; entry++) {
        if ((entry->type != RELOCATE_ADDRESS && entry->type != RELOCATE_GOT && entry->type != RELOCATE_PLT) ||
            entry->addend || image->symbols[entry->symbol].section)
            continue;
        const char *name = image->strings + image->symbols[entry->symbol].name;
        void *const *slot = (void **)(image->object->base + entry->offset);
        for (const struct hook *hook = hooks; hook < hooks + count; hook++) {
            if (!vgpu_equal(name, hook->name))
                continue;
            any = true;
            if (relocations == library->relocations.address)
                slot = divert(library, image, entry, hook);
        }
        /* A pointer in the library's data is the library's to change. */
        if (entry->type != RELOCATE_ADDRESS)
            note_import(library, name, slot);
    }
    return any;
}

static bool visit_table(struct library *library, const struct image *image, const struct hook *hooks, size_t count,
                        int64_t tag, int64_t size_tag)
{
    struct elf_relocation *table = image_table(image, tag);
    return table && visit_imports(library, image, hooks, count, table, image_entry(image, size_tag)->value);
}

void patch_imports(struct library *library, const struct image *image, const struct hook *hooks, size_t count)
{
    bool needs_copy = visit_table(library, image, hooks, count, TAG_RELOCATIONS, TAG_RELOCATION_BYTES);
    needs_copy |= visit_table(library, image, hooks, count, TAG_PLT_RELOCATIONS, TAG_PLT_RELOCATION_BYTES);
    if (!needs_copy)
        return;
    library->relocations = copy_relocations(image, NULL);
    library->has_failed |= !library->relocations.address;
    if (library->relocations.address)
        visit_imports(library, image, hooks, count, library->relocations.address, library->relocations.bytes);
}

void patch_initialiser(struct library *library, const struct image *image, const struct hook *hook)
{
    struct elf_dynamic *entry = image_entry(image, TAG_INIT);
    uintptr_t base = image->object->base;
    struct site *site;
    if (entry)
        entry->value = (uintptr_t)library_hook(library, hook, (void *)(base + entry->value), &site) - base;
}

/* The loader tries static TLS for any library that has a TLS descriptor, so we add one that nobody reads. */
void patch_for_static_tls(const struct image *image)
{
    static uint64_t descriptor[2];
    copy_relocations(image, &(struct elf_relocation){.offset = (uintptr_t)descriptor - image->object->base,
                                                     .type = RELOCATE_TLS_DESCRIPTOR});
}

void patch_to_fail_loading(const struct image *image)
{
    static const char missing[] = "/dev/null/vgpu cannot enforce its limits in this library";
    for (struct elf_dynamic *entry = image->object->dynamic; entry->tag; entry++)
        if (entry->tag == TAG_NEEDED)
            entry->value = (uintptr_t)missing - (uintptr_t)image->strings;
}
