#include "library.h"

enum { THUNK_BYTES = 16 };

static struct library libraries[MAX_LIBRARIES];
static STARTUP_STATE size_t library_count;

__attribute__((used)) struct site vgpu_sites[1536];
static size_t next_site;

extern const char vgpu_thunks[] __attribute__((visibility("hidden")));

/* The linker defines this as the start of the shim. Its code lies between that and its data. */
extern const char __ehdr_start[] __attribute__((visibility("hidden"))); // NOLINT(bugprone-reserved-identifier)

/* Thunk i serves site i. It jumps, so the handler sees the caller's stack arguments and return address. */
_Static_assert(COUNT_OF(vgpu_sites) == 1536 && sizeof(struct site) == 32, "the figures in the thunks");
__asm__(".pushsection .text.vgpu_thunks, \"ax\", @progbits\n"
        ".balign 16\n"
        ".globl vgpu_thunks\n"
        ".hidden vgpu_thunks\n"
        "vgpu_thunks:\n"
        ".set .Lsite, 0\n"
        ".rept 1536\n"
        "    .byte 0xf3, 0x0f, 0x1e, 0xfa\n" /* endbr64, which old assemblers do not know */
        "    lea vgpu_sites + 32 * .Lsite(%rip), %r11\n"
        "    jmp .Lto_handler\n"
        "    .balign 16\n"
        "    .set .Lsite, .Lsite + 1\n"
        ".endr\n"
        ".Lto_handler:\n"
        "    xchg %r9, %r11\n"
        "    jmp *(%r9)\n"
        ".popsection");

struct library *library_add(const struct loaded_object *object)
{
    /* Unused records first: at exit a library is "unloaded" while other threads may still be calling it. */
    size_t index = library_count;
    if (index == MAX_LIBRARIES)
        for (index = 0; index < MAX_LIBRARIES && libraries[index].object;)
            index++;
    if (index == MAX_LIBRARIES)
        return NULL;

    struct library *library = &libraries[index];
    if (library->symbols.address)
        sys_unmap(library->symbols.address, library->symbols.bytes);
    if (library->relocations.address)
        sys_unmap(library->relocations.address, library->relocations.bytes);
    for (size_t i = 0; index < library_count && i < COUNT_OF(vgpu_sites); i++)
        if (vgpu_sites[i].library == library)
            vgpu_sites[i].library = NULL;
    *library = (struct library){
        .object = object,
        .code_start = object->base,
        .code_end = (uintptr_t)object->dynamic, /* every linker puts the dynamic section after the code */
    };
    if (index == library_count)
        __atomic_store_n(&library_count, index + 1, __ATOMIC_RELEASE);
    return library;
}

void library_remove(const struct loaded_object *object)
{
    for (size_t i = 0; i < library_count; i++)
        if (libraries[i].object == object)
            libraries[i].object = NULL;
}

/* They are taken in turn, so that those of an unloaded library are reused as late as can be. */
static struct site *free_site(void)
{
    for (size_t tries = 0; tries < COUNT_OF(vgpu_sites); tries++) {
        struct site *site = &vgpu_sites[next_site++ % COUNT_OF(vgpu_sites)];
        if (!site->library || !site->library->object)
            return site;
    }
    return NULL;
}

void *library_hook(struct library *library, const struct hook *hook, void *real, struct site **site)
{
    if (!(*site = free_site())) {
        library->has_failed = true;
        return real;
    }
    **site = (struct site){hook->handler, real, library, hook->detail};
    return (void *)(vgpu_thunks + (*site - vgpu_sites) * THUNK_BYTES);
}

static struct library *library_at(const void *address)
{
    for (size_t i = 0, count = __atomic_load_n(&library_count, __ATOMIC_ACQUIRE); i < count; i++)
        if (libraries[i].object && (uintptr_t)address >= libraries[i].code_start &&
            (uintptr_t)address < libraries[i].code_end)
            return &libraries[i];
    return NULL;
}

struct library *library_hip_at(const void *address)
{
    struct library *library = library_at(address);
    return library && library->is_hip ? library : NULL;
}

bool library_has_hip(void)
{
    for (size_t i = 0, count = __atomic_load_n(&library_count, __ATOMIC_ACQUIRE); i < count; i++)
        if (libraries[i].object && libraries[i].is_hip)
            return true;
    return false;
}

bool library_is_smi_or_shim_at(const void *address)
{
    const struct library *library = library_at(address);
    return library ? library->is_smi
                   : (uintptr_t)address >= (uintptr_t)__ehdr_start && (uintptr_t)address < (uintptr_t)vgpu_sites;
}

/* A library that does not import errno does not look at it. */
static int *errno_of(const struct library *library)
{
    return library->errno_location ? ((int *(*)(void)) * library->errno_location)() : NULL;
}

int library_fail(const struct library *library, int error)
{
    int *location = errno_of(library);
    if (location)
        *location = error;
    return -1;
}

int library_errno(const struct library *library)
{
    const int *location = errno_of(library);
    return location ? *location : ERR_NOENT;
}

const struct library *library_that_opens(const struct library *library)
{
    for (size_t i = 0, count = __atomic_load_n(&library_count, __ATOMIC_ACQUIRE); !library->open && i < count; i++)
        if (libraries[i].object && libraries[i].open)
            return &libraries[i];
    return library;
}

int library_open(const struct library *library, const char *path, int flags)
{
    if (!library->open)
        return sys_open(path, flags);
    int errno_before = library_errno(library);
    int fd = ((int (*)(const char *, int, ...))*library->open)(path, flags | OPEN_CLOSE_ON_EXEC);
    if (fd < 0)
        fd = -library_errno(library);
    library_fail(library, errno_before);
    return fd;
}
