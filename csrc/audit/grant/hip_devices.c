#include "hip_devices.h"

#include "slices.h"

#define HIP_VARIABLE "HIP_VISIBLE_DEVICES"
#define CUDA_VARIABLE "CUDA_VISIBLE_DEVICES"
#define DEFAULT_PREFIX "VGPU_DEFAULT_"
/* A CDI spec's variables override the user's, so a spec gives HIP_VISIBLE_DEVICES with this prefix. */
#define UNLESS_SET_PREFIX "VGPU_UNLESS_SET_"

enum { LIST_BYTES = sizeof "GPU-0123456789abcdef" * VGPU_MAX_GPUS };

/* Without its prefix, it is also the entry of HIP_VISIBLE_DEVICES. */
static char default_entry[sizeof DEFAULT_PREFIX HIP_VARIABLE + LIST_BYTES];

/* NULL if there is no such variable, or if a program chose its value. */
static const char *default_list(const struct environment *environment)
{
    const char *marked = settings_get(environment, DEFAULT_PREFIX HIP_VARIABLE);
    if (!marked || !slices.count || slices.list[0].grant->flags & VGPU_GRANT_FROM_ENVIRONMENT)
        return NULL;
    const char *list = settings_get(environment, HIP_VARIABLE);
    return list && vgpu_equal(list, marked) ? list : NULL;
}

/* The most GPUs that ROCr can list. */
static uint32_t count_listed(const struct environment *environment)
{
    const char *list = settings_get(environment, VISIBLE_VARIABLE);
    uint32_t count = list ? 1 : VGPU_MAX_GPUS;
    for (; list && *list; list++)
        count += *list == ',';
    return (uint32_t)min_u64(count, slices.list[0].gpu_count);
}

/* The first `count` items of `chosen`. If that is NULL, the first `count` indices. */
static void write_list(struct vgpu_text *text, const char *chosen, uint32_t count)
{
    for (uint32_t index = 0; !chosen && index < count; index++)
        vgpu_text_format(text, "%s%lu", index ? "," : "", (uint64_t)index);
    for (uint32_t commas = 0; chosen && *chosen && (commas += *chosen == ',') < count; chosen++)
        vgpu_text_append(text, chosen, 1);
}

/* `prefix` includes the equals sign. */
static char **find_entry(char **environment, const char *prefix)
{
    while (*environment && !vgpu_after(*environment, prefix))
        environment++;
    return *environment ? environment : NULL;
}

/* A shell may have been given a name twice, and takes the last. */
static void replace_entries(char **environment, const char *prefix, char *entry)
{
    while ((environment = find_entry(environment, prefix)))
        *environment++ = entry;
}

static char *make_entry(char *storage, size_t capacity, const char *prefix, const char *value)
{
    struct vgpu_text text = vgpu_text_in(storage, capacity);
    vgpu_text_format(&text, "%s%s", prefix, value);
    return storage;
}

void hip_devices_update_at_start(char **environment)
{
    static char cuda_entry[sizeof CUDA_VARIABLE + LIST_BYTES];
    char **offered = find_entry(environment, UNLESS_SET_PREFIX HIP_VARIABLE "=");
    if (offered && !find_entry(environment, HIP_VARIABLE "="))
        *offered += sizeof UNLESS_SET_PREFIX - 1;

    const char *list = default_list(&slices.at_start);
    if (!list)
        return;
    const char *chosen = settings_get(&slices.at_start, CUDA_VARIABLE);
    char wanted[LIST_BYTES];
    struct vgpu_text text = vgpu_text_in(wanted, sizeof wanted);
    write_list(&text, chosen, count_listed(&slices.at_start));
    if (chosen && !vgpu_equal(chosen, wanted))
        replace_entries(environment, CUDA_VARIABLE "=",
                        make_entry(cuda_entry, sizeof cuda_entry, CUDA_VARIABLE "=", wanted));
    if (*wanted && vgpu_equal(list, wanted))
        return;
    make_entry(default_entry, sizeof default_entry, DEFAULT_PREFIX HIP_VARIABLE "=", wanted);
    replace_entries(environment, DEFAULT_PREFIX HIP_VARIABLE "=", default_entry);
    replace_entries(environment, HIP_VARIABLE "=", default_entry + sizeof DEFAULT_PREFIX - 1);
}

/* HIP keeps no pointer to an empty value, which could then not change any more. This one also selects no GPU. */
void hip_devices_update_at_load(void)
{
    if (vgpu_equal(default_entry, DEFAULT_PREFIX HIP_VARIABLE "="))
        make_entry(default_entry, sizeof default_entry, DEFAULT_PREFIX HIP_VARIABLE "=", "-1");
}

/* putenv can put a constant in the environment. */
static bool overwrite(const char *value, const char *replacement)
{
    if (!sys_is_writable((uintptr_t)value))
        return false;
    __builtin_memcpy((char *)value, replacement, vgpu_length(replacement) + 1);
    return true;
}

/* By now HIP has kept pointers to the values of both variables, and it reads them once ROCr has started. So the value
 * must change where it lies. If the new one does not fit there, an empty one makes HIP use CUDA_VISIBLE_DEVICES. */
void hip_devices_update_for_hip(const struct library *rocr)
{
    struct environment environment = slices_environment(rocr);
    const char *list = default_list(&environment);
    if (!list)
        return;
    char wanted[LIST_BYTES];
    struct vgpu_text text = vgpu_text_in(wanted, sizeof wanted);
    write_list(&text, settings_get(&environment, CUDA_VARIABLE), count_listed(&environment));
    const char *replacement = text.length <= vgpu_length(list) ? wanted : "";
    const char *marked = settings_get(&environment, DEFAULT_PREFIX HIP_VARIABLE);
    if (!vgpu_equal(list, wanted) && overwrite(list, replacement))
        overwrite(marked, replacement);
}
