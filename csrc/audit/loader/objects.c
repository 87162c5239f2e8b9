#include "objects.h"

/* A large PyTorch program loads about 500. */
enum { MAX_OBJECTS = 4096 };

static struct code_range {
    uintptr_t start, end; /* the end is 0 in a free entry */
    const char *path;
} ranges[MAX_OBJECTS];
static STARTUP_STATE size_t range_count;

void objects_add(const struct loaded_object *object)
{
    size_t index = 0;
    while (index < range_count && ranges[index].end)
        index++;
    if (index == MAX_OBJECTS)
        return;
    ranges[index].path = object->path;
    __atomic_store_n(&ranges[index].start, object->base, __ATOMIC_RELAXED);
    /* Every linker puts the dynamic section after the code. */
    __atomic_store_n(&ranges[index].end, (uintptr_t)object->dynamic, __ATOMIC_RELEASE);
    if (index == range_count)
        __atomic_store_n(&range_count, index + 1, __ATOMIC_RELEASE);
}

void objects_remove(const struct loaded_object *object)
{
    for (size_t i = 0; i < range_count; i++)
        if (ranges[i].end == (uintptr_t)object->dynamic)
            __atomic_store_n(&ranges[i].end, 0, __ATOMIC_RELAXED);
}

const char *objects_path_at(const void *address)
{
    for (size_t i = 0, count = __atomic_load_n(&range_count, __ATOMIC_ACQUIRE); i < count; i++)
        if ((uintptr_t)address < __atomic_load_n(&ranges[i].end, __ATOMIC_ACQUIRE) &&
            (uintptr_t)address >= __atomic_load_n(&ranges[i].start, __ATOMIC_RELAXED))
            return ranges[i].path;
    return NULL;
}

void objects_set_variable(const struct loaded_object *object, const char *name, const char *value, bool replaces)
{
    while (object->previous)
        object = object->previous;
    for (struct image image; object; object = object->next) {
        int (*set)(const char *, const char *, int);
        if (image_open(&image, object) && image_find(&image, "gnu_get_libc_version", NULL) &&
            (set = image_function(&image, "setenv"))) {
            set(name, value, replaces);
            return;
        }
    }
}
