#include "tls.h"

#include "patch.h"
#include "text.h"

#define TUNABLES "GLIBC_TUNABLES"
#define ROOM_TUNABLE "glibc.rtld.optional_static_tls="

enum { DEFAULT_ROOM_BYTES = 512, SMALL_BYTES = 128, SPARE_BYTES = 1024, MOST_ALIGNMENT = 64 };
enum { ELF_MAGIC = 0x464c457f, FLAG_STATIC_TLS = 0x10, SEGMENT_TLS = 7, SYMBOL_TLS = 6 };

struct elf_header {
    uint32_t magic, unused[7];
    uint64_t segments_offset;
    uint16_t more_unused[8], segment_count;
};

struct elf_segment {
    uint32_t type, flags;
    uint64_t offset, address, physical_address, file_bytes, memory_bytes, alignment;
};

static struct elf_segment tls_segment_in_file(const char *path)
{
    struct elf_header header = {0};
    struct elf_segment segment = {0};
    int fd = sys_open(path, OPEN_READ);
    if (fd < 0)
        return segment;
    sys_call(NR_PREAD, fd, (long)&header, sizeof header, 0);
    for (uint64_t i = 0; i < header.segment_count && segment.type != SEGMENT_TLS; i++) {
        uint64_t offset = header.segments_offset + i * sizeof segment;
        if (sys_call(NR_PREAD, fd, (long)&segment, sizeof segment, (long)offset) != sizeof segment)
            break;
    }
    sys_close(fd);
    return segment;
}

/* One of another type if it has none. The list of segments is usually in the object's first page. BOLT moves it to the
 * end of the file, where it need not be mapped at all, and an object that was linked for a fixed address has nothing
 * at its base. */
static struct elf_segment tls_segment(const struct image *image)
{
    uintptr_t base = image->object->base;
    const struct elf_header *header = (const void *)base;
    bool has_table_there = (uintptr_t)image->gnu_hash - base < PAGE_BYTES || (uintptr_t)image->hash - base < PAGE_BYTES;
    if (!base || !(has_table_there || sys_is_mapped(base)) || header->magic != ELF_MAGIC ||
        header->segments_offset + header->segment_count * sizeof(struct elf_segment) > PAGE_BYTES)
        return tls_segment_in_file(image->object->path);
    const struct elf_segment *segments = (const void *)(base + header->segments_offset);
    for (size_t i = 0; i < header->segment_count; i++)
        if (segments[i].type == SEGMENT_TLS)
            return segments[i];
    return (struct elf_segment){0};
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

static bool needs_static_tls(const struct image *image, uint64_t bytes)
{
    const struct elf_dynamic *flags = image_entry(image, TAG_FLAGS);
    if (flags && flags->value & FLAG_STATIC_TLS)
        return true;
    if (!image_find(image, "malloc", NULL))
        return bytes > SMALL_BYTES && exports_tls(image);
    patch_for_static_tls(image);
    return true;
}

bool tls_make_room(const struct image *image, const struct vgpu_command *command)
{
    static STARTUP_STATE uint64_t needed_bytes, all_bytes;
    struct elf_segment segment = tls_segment(image);
    uint64_t bytes = segment.type == SEGMENT_TLS ? segment.memory_bytes + segment.alignment : 0;
    if (!bytes)
        return true;
    needed_bytes += needs_static_tls(image, bytes) ? bytes : 0;
    /* A library with TLS descriptors takes of the room whenever it fits. So once any is needed, there must be room
     * for all, as there is with no auditor. */
    all_bytes += bytes;
    if (needed_bytes > DEFAULT_ROOM_BYTES && all_bytes > room_bytes(vgpu_variable(command->environment, TUNABLES))) {
        char setting[64];
        struct vgpu_text text = vgpu_text_in(setting, sizeof setting);
        vgpu_text_format(&text, ROOM_TUNABLE "%lu", all_bytes + SPARE_BYTES);
        vgpu_command_restart(command, TUNABLES, setting);
    }
    const struct elf_dynamic *flags = image_entry(image, TAG_FLAGS);
    return segment.alignment <= MOST_ALIGNMENT || !(flags && flags->value & FLAG_STATIC_TLS);
}
