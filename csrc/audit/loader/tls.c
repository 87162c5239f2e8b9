#include "tls.h"

#include "patch.h"
#include "text.h"

#define TUNABLES "GLIBC_TUNABLES"
#define ROOM_TUNABLE "glibc.rtld.optional_static_tls="

enum { DEFAULT_ROOM_BYTES = 512, SMALL_BYTES = 128, SPARE_BYTES = 1024 };
enum { FLAG_STATIC_TLS = 0x10, SEGMENT_TLS = 7, SYMBOL_TLS = 6 };

struct elf_header {
    uint32_t magic, unused[7];
    uint64_t segments_offset;
    uint16_t more_unused[8], segment_count;
};

struct elf_segment {
    uint32_t type, flags;
    uint64_t offset, address, physical_address, file_bytes, memory_bytes, alignment;
};

static uint64_t tls_bytes(const struct image *image)
{
    const struct elf_header *header = (const void *)image->object->base;
    /* An object's first segment need not start at its base. */
    bool is_near_symbols = (uintptr_t)image->gnu_hash - image->object->base < PAGE_BYTES;
    if (!(is_near_symbols || sys_is_mapped(image->object->base)) || header->magic != 0x464c457f ||
        header->segments_offset + header->segment_count * sizeof(struct elf_segment) > PAGE_BYTES)
        return 0;
    const struct elf_segment *segments = (const void *)(image->object->base + header->segments_offset);
    for (size_t i = 0; i < header->segment_count; i++)
        if (segments[i].type == SEGMENT_TLS)
            return segments[i].memory_bytes + segments[i].alignment;
    return 0;
}

/* The program may then refer to it as static TLS, and nothing in the library says so. */
static bool exports_tls(const struct image *image)
{
    for (size_t i = 0, count = image_symbol_count(image); i < count; i++)
        if (image->symbols[i].section && (image->symbols[i].info & 15) == SYMBOL_TLS)
            return true;
    return false;
}

/* The last setting counts. */
static uint64_t room_bytes(const char *tunables)
{
    uint64_t bytes = DEFAULT_ROOM_BYTES;
    for (; tunables && *tunables; tunables++) {
        const char *value = vgpu_after(tunables, ROOM_TUNABLE), *digits = value ? vgpu_after(value, "0x") : NULL;
        if (value)
            vgpu_take_number(digits ? &digits : &value, digits ? 16 : 10, &bytes);
    }
    return bytes;
}

void tls_make_room(const struct image *image, const struct vgpu_command *command)
{
    static STARTUP_STATE uint64_t needed_bytes;
    const struct elf_dynamic *flags = image_entry(image, TAG_FLAGS);
    uint64_t bytes = tls_bytes(image);
    if (bytes && !(flags && flags->value & FLAG_STATIC_TLS)) {
        if (image_find(image, "malloc", NULL))
            patch_for_static_tls(image);
        else if (bytes <= SMALL_BYTES || !exports_tls(image))
            return;
    }
    needed_bytes += bytes;
    if (!bytes || needed_bytes <= room_bytes(vgpu_variable(command->environment, TUNABLES)))
        return;
    char setting[64];
    struct vgpu_text text = vgpu_text_in(setting, sizeof setting);
    vgpu_text_format(&text, ROOM_TUNABLE "%lu", needed_bytes + SPARE_BYTES);
    vgpu_command_restart(command, TUNABLES, setting);
}
