/* Tells from a dispatch's kernel descriptor which kernel it is, by the code object around it. */
#include "driver.h"
#include "engine.h"

#include <elf.h>

#define BLIT_PREFIX "__amd_rocclr_"
#define DESCRIPTOR_BYTES 64
#define DESCRIPTOR_PROPERTIES 56
#define WAVE32_PROPERTY (1U << 10)
#define MACHINE_AMDGPU 224
#define NOTE_AMDGPU_METADATA 32
#define CACHED_KERNELS 1024

/* A loaded code object: its segments lie at their addresses, counted from its ELF header. */
struct image {
    const u8 *base;
    u64 bytes;
};

/* Unloading makes no call to the driver, so an entry holds only while the descriptor is unchanged. */
static struct cached_kernel {
    u64 descriptor;
    u8 contents[DESCRIPTOR_BYTES];
    struct kernel kernel;
} *cache;
static pthread_mutex_t cache_lock;

void kernels_reset(void)
{
    pthread_mutex_init(&cache_lock, NULL);
    cache = NULL;
}

static const void *image_part(const struct image *image, u64 offset, u64 bytes)
{
    return offset <= image->bytes && bytes <= image->bytes - offset ? image->base + offset : NULL;
}

static const Elf64_Phdr *find_segment(const struct image *image, u32 type)
{
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)image->base;
    const Elf64_Phdr *segments = image_part(image, header->e_phoff, header->e_phnum * sizeof(Elf64_Phdr));
    for (u32 i = 0; segments && i < header->e_phnum; i++) {
        if (segments[i].p_type == type && image_part(image, segments[i].p_vaddr, segments[i].p_filesz)) {
            return &segments[i];
        }
    }
    return NULL;
}

static u64 dynamic_value(const struct image *image, int64_t tag)
{
    const Elf64_Phdr *segment = find_segment(image, PT_DYNAMIC);
    for (u64 i = 0; segment && i < segment->p_filesz / sizeof(Elf64_Dyn); i++) {
        const Elf64_Dyn *entry = (const Elf64_Dyn *)(image->base + segment->p_vaddr) + i;
        if (entry->d_tag == tag) {
            return entry->d_un.d_val;
        }
    }
    return 0;
}

static const char *symbol_at(const struct image *image, u64 offset)
{
    u64 names_bytes = dynamic_value(image, DT_STRSZ);
    const char *names = image_part(image, dynamic_value(image, DT_STRTAB), names_bytes);
    const u32 *hash = image_part(image, dynamic_value(image, DT_HASH), 2 * sizeof(u32));
    u64 count = hash ? hash[1] : 0;
    const Elf64_Sym *symbols = image_part(image, dynamic_value(image, DT_SYMTAB), count * sizeof(Elf64_Sym));
    if (!names || !names_bytes || names[names_bytes - 1] != '\0') {
        return NULL;
    }
    for (u64 i = 0; symbols && i < count; i++) {
        if (symbols[i].st_value == offset && symbols[i].st_size > 0 && symbols[i].st_name < names_bytes) {
            return names + symbols[i].st_name;
        }
    }
    return NULL;
}

static void read_arguments(const struct image *image, const char *symbol, struct kernel *kernel)
{
    const Elf64_Phdr *segment = find_segment(image, PT_NOTE);
    for (u64 position = 0; segment && position + sizeof(Elf64_Nhdr) <= segment->p_filesz;) {
        const Elf64_Nhdr *note = (const Elf64_Nhdr *)(image->base + segment->p_vaddr + position);
        u64 contents = position + sizeof *note + round_up(note->n_namesz, 4);
        position = contents + round_up(note->n_descsz, 4);
        if (note->n_type == NOTE_AMDGPU_METADATA && position <= segment->p_filesz) {
            read_argument_list(image->base + segment->p_vaddr + contents, note->n_descsz, symbol, kernel);
        }
    }
}

static bool find_image(u64 descriptor, const struct buffer *buffer, struct image *image)
{
    for (u64 page = descriptor & ~(PAGE_BYTES - 1); page >= buffer->address; page -= PAGE_BYTES) {
        const Elf64_Ehdr *header = pointer_to(page);
        if (memcmp(header->e_ident, ELFMAG, SELFMAG) == 0 && header->e_machine == MACHINE_AMDGPU) {
            *image = (struct image){pointer_to(page), buffer->address + buffer->bytes - page};
            return true;
        }
    }
    return false;
}

static struct kernel identify(u64 descriptor)
{
    struct kernel kernel = {.kind = KERNEL_WITHOUT_ELF};
    struct buffer buffer;
    struct image image;
    if (!buffers_find(descriptor, &buffer) || !find_image(descriptor, &buffer, &image)) {
        return kernel;
    }
    const char *symbol = symbol_at(&image, descriptor - (uintptr_t)image.base);
    if (!symbol) {
        return kernel;
    }
    kernel.wave32 = (*(const u16 *)pointer_to(descriptor + DESCRIPTOR_PROPERTIES) & WAVE32_PROPERTY) != 0;
    kernel.kind = starts_with(symbol, BLIT_PREFIX) ? KERNEL_HIP_BLIT : KERNEL_APPLICATION;
    if (kernel.kind == KERNEL_HIP_BLIT) {
        const char *name = symbol + strlen(BLIT_PREFIX);
        memcpy(kernel.blit_name, name, smaller(strcspn(name, "."), sizeof kernel.blit_name - 1));
        read_arguments(&image, symbol, &kernel);
    }
    return kernel;
}

struct kernel kernel_at(u64 descriptor)
{
    struct kernel kernel = {.kind = KERNEL_APPLICATION};
    if (!descriptor) {
        return kernel;
    }
    pthread_mutex_lock(&cache_lock);
    if (!cache) {
        cache = calloc(CACHED_KERNELS, sizeof *cache);
    }
    struct cached_kernel uncached = {0};
    struct cached_kernel *entry = cache ? &cache[descriptor / DESCRIPTOR_BYTES % CACHED_KERNELS] : &uncached;
    if (entry->descriptor != descriptor || memcmp(entry->contents, pointer_to(descriptor), DESCRIPTOR_BYTES) != 0) {
        entry->descriptor = descriptor;
        memcpy(entry->contents, pointer_to(descriptor), DESCRIPTOR_BYTES);
        entry->kernel = identify(descriptor);
    }
    kernel = entry->kernel;
    pthread_mutex_unlock(&cache_lock);
    return kernel;
}
