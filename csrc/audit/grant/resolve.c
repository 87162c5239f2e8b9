#include "resolve.h"

#include "log.h"
#include "process.h"
#include "size.h"
#include "slices.h"
#include "visible.h"

/* Indices into process.gpus, in the order of a ROCR_VISIBLE_DEVICES. */
struct gpu_list {
    uint32_t count, indices[MAX_GPU_NODES];
};

struct resolution {
    struct environment environment;
    bool aloud;
    struct vgpu_text *problem;
};

static void read_unique_ids(uint64_t *unique_ids)
{
    for (uint32_t i = 0; i < process.gpu_count; i++)
        unique_ids[i] = process.gpus[i].node.unique_id;
}

static void select_gpus(const char *visible_devices, struct gpu_list *list)
{
    uint64_t unique_ids[MAX_GPU_NODES] = {0};
    read_unique_ids(unique_ids);
    list->count = vgpu_visible_select(visible_devices, unique_ids, process.gpu_count, list->indices);
}

static void read_gpus(const struct library *library)
{
    static struct gpu_node nodes[MAX_GPU_NODES]; /* under process.lock; too large for a small thread's stack */
    process.gpu_count = topology_read(library, nodes, MAX_GPU_NODES);
    for (uint32_t i = 0; i < process.gpu_count; i++) {
        process.gpu_ids[i] = nodes[i].gpu_id;
        process.gpus[i] = (struct gpu){.node = nodes[i],
                                       .machine_index = i,
                                       .cus = vgpu_mask_first(nodes[i].geometry.cu_count),
                                       .own_limit_bytes = VGPU_UNLIMITED,
                                       .position = UNLISTED};
    }
}

/* Narrows the GPU's CUs to `wanted`, or to the nearest set that the hardware honours. */
static void narrow_cus(const struct resolution *resolution, struct gpu *gpu, uint32_t index,
                       const struct vgpu_mask *wanted)
{
    struct vgpu_mask common = vgpu_mask_common(wanted, &gpu->cus), valid = common;
    enum vgpu_mask_result flaw = vgpu_mask_check(&common, &gpu->node.geometry);
    vgpu_mask_confine(&valid, &gpu->cus, &gpu->node.geometry);
    gpu->cus = valid;
    if (!flaw || !resolution->aloud)
        return;
    char cus[256];
    vgpu_mask_format(&valid, cus, sizeof cus);
    log_line(LOG_WARNING, MASK_VARIABLE " %s on GPU %lu; using CUs %s",
             flaw == VGPU_MASK_EMPTY ? "selects no CU of the slice" : vgpu_mask_problem(flaw), (uint64_t)index, cus);
}

/* A change is one write, so a set that stays torn for this long is damaged. */
static bool read_whole_cus(const struct vgpu_grant_gpu *entry, struct vgpu_mask *cus)
{
    uint32_t check;
    for (int waited_ms = 0; waited_ms < 200; waited_ms++, sys_sleep_ns(MILLISECOND_NS))
        if (vgpu_grant_read_cus(entry, cus, &check))
            return true;
    return false;
}

static bool apply_entry(const struct resolution *resolution, size_t depth, struct gpu *gpu, uint32_t index)
{
    const struct slice *slice = &slices.list[depth];
    const struct vgpu_grant_gpu *entry = index < slice->gpu_count ? &slice->grant->gpus[index] : NULL;
    const uint64_t *limit_bytes = entry ? &entry->limit_bytes : &slice->grant->other_gpus_limit_bytes;
    gpu->shares[depth] = (struct share){.limit_bytes = limit_bytes, .entry = entry, .grant_index = index};
    /* A container counts only the GPUs that it has. */
    if (entry && entry->machine_number)
        gpu->machine_index = entry->machine_number - 1;
    struct vgpu_mask cus = {0};
    if (entry && !read_whole_cus(entry, &cus)) {
        vgpu_text_format(resolution->problem, "the CUs in the grant of %q are damaged (start the slice again)",
                         slice->ledger_path);
        return false;
    }
    bool is_best_effort = vgpu_grant_means_no_cus(slice->grant, &cus);
    gpu->is_best_effort |= is_best_effort;
    if (is_best_effort || vgpu_mask_is_empty(&cus))
        return true;
    struct vgpu_mask all = vgpu_mask_first(gpu->node.geometry.cu_count), real = vgpu_mask_common(&cus, &all);
    if (!vgpu_mask_count(&real)) {
        vgpu_text_format(resolution->problem, MASK_VARIABLE " names no CU that GPU %lu has (its CUs are 0-%lu)",
                         (uint64_t)index, (uint64_t)gpu->node.geometry.cu_count - 1);
        return false;
    }
    narrow_cus(resolution, gpu, index, &real);
    return true;
}

static bool apply_grant(const struct resolution *resolution, size_t depth)
{
    const struct slice *slice = &slices.list[depth];
    for (uint32_t index = 0; index < slice->gpu_count; index++)
        for (uint32_t i = 0; i < process.gpu_count; i++)
            if (process.gpu_ids[i] == slice->grant->gpus[index].gpu_id &&
                !apply_entry(resolution, depth, &process.gpus[i], index))
                return false;
    return true;
}

/* The GPU indices that variables name. Those beyond the visible GPUs are strays. */
struct strays {
    struct vgpu_mask masks, limits;
};

/* The usual cause of a stray is a variable written with the machine's index of the GPU, which would then run open. */
static bool check_strays(const struct resolution *resolution, size_t depth, const struct gpu_list *list,
                         const struct strays *strays)
{
    bool any_unmasked = false, any_unlimited = false;
    for (uint32_t index = 0; index < list->count; index++) {
        const struct gpu *gpu = &process.gpus[list->indices[index]];
        const uint64_t *limit_bytes = gpu->shares[depth].limit_bytes;
        any_unmasked |= limit_bytes && vgpu_mask_count(&gpu->cus) == gpu->node.geometry.cu_count;
        any_unlimited |= limit_bytes && min_u64(*limit_bytes, gpu->own_limit_bytes) == VGPU_UNLIMITED;
    }
    for (uint32_t index = list->count; index < VGPU_MASK_BITS; index++) {
        bool is_mask = any_unmasked && vgpu_mask_has(&strays->masks, index);
        if (!is_mask && !(any_unlimited && vgpu_mask_has(&strays->limits, index)))
            continue;
        vgpu_text_format(resolution->problem,
                         "%s names GPU %lu, but only %lu can be seen (they count from 0, after " VISIBLE_VARIABLE ")",
                         is_mask ? MASK_VARIABLE : settings_limit_name(index).text, (uint64_t)index,
                         (uint64_t)list->count);
        return false;
    }
    return true;
}

/* Indices refer to the first process's list of GPUs, whatever this process has made of its own. */
static bool apply_recorded_environment(const struct resolution *resolution, size_t depth)
{
    const struct slice *slice = &slices.list[depth];
    struct gpu_list list;
    select_gpus(slice_visible_devices(slice), &list);
    for (uint32_t index = 0; index < list.count; index++)
        if (!apply_entry(resolution, depth, &process.gpus[list.indices[index]], index))
            return false;
    struct strays strays = {0};
    for (uint32_t index = list.count; index < slice->gpu_count && index < VGPU_MAX_GPUS; index++) {
        if (vgpu_mask_count(&slice->grant->gpus[index].cus))
            vgpu_mask_add(&strays.masks, index);
        if (slice->grant->gpus[index].limit_variable_hash)
            vgpu_mask_add(&strays.limits, index);
    }
    return check_strays(resolution, depth, &list, &strays);
}

/* The variable's value, if it is this process's own. One that is as it was recorded says nothing: the grant may have
 * been resized since. */
static const char *own_value(const struct resolution *resolution, const char *name, uint64_t recorded_hash)
{
    const char *value = settings_get(&resolution->environment, name);
    return vgpu_hash(value) && vgpu_hash(value) != recorded_hash ? value : NULL;
}

static const char *own_indexed_limit(const struct resolution *resolution, uint32_t index)
{
    const struct slice *slice = &slices.list[0];
    return own_value(resolution, settings_limit_name(index).text,
                     index < slice->gpu_count ? slice->grant->gpus[index].limit_variable_hash : 0);
}

static const char *own_mask(const struct resolution *resolution)
{
    return own_value(resolution, MASK_VARIABLE, slices.list[0].grant->mask_variable_hash);
}

/* `index` is where this process sees the GPU. */
static bool tighten_limit(const struct resolution *resolution, struct gpu *gpu, uint32_t index)
{
    const struct slice *slice = &slices.list[0];
    struct indexed_name indexed = settings_limit_name(index);
    const char *name = indexed.text, *value = own_indexed_limit(resolution, index);
    if (!value)
        value = own_value(resolution, name = LIMIT_VARIABLE, slice->grant->limit_variable_hash);
    uint64_t wanted_bytes = 0, granted_bytes = *gpu->shares[0].limit_bytes;
    if (!settings_parse_limit(name, value, &wanted_bytes, resolution->problem))
        return false;
    if (wanted_bytes)
        gpu->own_limit_bytes = wanted_bytes;
    if (wanted_bytes > granted_bytes && resolution->aloud)
        log_line(LOG_WARNING, "%s='%q' cannot raise the limit of %s on GPU %lu%s", name, value,
                 vgpu_size_text(granted_bytes).text, gpu->machine_index,
                 slice->grant->flags & VGPU_GRANT_FROM_ENVIRONMENT
                     ? ", which a running process set (for a separate budget, set " LEDGER_VARIABLE ")"
                     : "");
    return true;
}

static bool tighten_cus(const struct resolution *resolution, struct gpu *gpu, uint32_t index)
{
    struct vgpu_mask cus, named;
    if (!settings_parse_mask(own_mask(resolution), index, &cus, &named, resolution->problem))
        return false;
    if (vgpu_mask_has(&named, index)) {
        gpu->variable_cus = cus;
        narrow_cus(resolution, gpu, index, &cus);
    }
    return true;
}

/* The innermost slice's GPUs in its order, as numbered here: a container that lacks some render nodes counts fewer. */
static void list_own_gpus(struct gpu_list *list)
{
    const struct slice *slice = &slices.list[0];
    list->count = 0;
    for (uint32_t index = 0; index < slice->gpu_count; index++)
        for (uint32_t i = 0; i < process.gpu_count && list->count < MAX_GPU_NODES; i++)
            if (process.gpu_ids[i] == slice->grant->gpus[index].gpu_id)
                list->indices[list->count++] = i;
}

const char *resolve_visible_devices(const char *value)
{
    const struct slice *slice = &slices.list[0];
    const char *unchanged = value ? value : slice_visible_devices(slice);
    if (!unchanged || slice->grant->flags & VGPU_GRANT_FROM_ENVIRONMENT ||
        (value && !(slice->grant->flags & VGPU_GRANT_COUNTS_OWN_GPUS)))
        return unchanged;
    /* Under process.lock; too large for a small thread's stack. */
    static struct gpu_list own, list;
    static uint64_t unique_ids[MAX_GPU_NODES];
    list_own_gpus(&own);
    read_unique_ids(unique_ids);
    /* The exported list means all of the slice's GPUs, also once a partition switch has renumbered the machine's. */
    if (value && slice_visible_devices(slice) && vgpu_equal(value, slice_visible_devices(slice)))
        value = NULL;
    list.count =
        vgpu_visible_select_in_slice(value, unique_ids, process.gpu_count, own.indices, own.count, list.indices);
    struct vgpu_text text = vgpu_text_in(process.visible_devices, sizeof process.visible_devices);
    for (uint32_t i = 0; i < list.count; i++)
        vgpu_text_format(&text, "%s%lu", i ? "," : "", (uint64_t)list.indices[i]);
    return list.count ? text.start : unchanged;
}

static bool has_lost_its_gpus(void)
{
    for (uint32_t i = 0; i < process.gpu_count; i++)
        if (process.gpus[i].shares[0].limit_bytes)
            return false;
    return process.gpu_count && !(slices.list[0].grant->flags & VGPU_GRANT_FROM_ENVIRONMENT);
}

static bool apply_own_variables(const struct resolution *resolution)
{
    const struct vgpu_grant *grant = slices.list[0].grant;
    const char *visible = settings_get(&resolution->environment, VISIBLE_VARIABLE);
    struct gpu_list list;
    select_gpus(resolve_visible_devices(visible), &list);
    uint32_t usable_count = 0;
    for (uint32_t index = 0; index < list.count; index++) {
        struct gpu *gpu = &process.gpus[list.indices[index]];
        if (gpu->is_granted && !(tighten_limit(resolution, gpu, index) && tighten_cus(resolution, gpu, index)))
            return false;
        gpu->position = gpu->is_granted ? usable_count++ : UNLISTED;
    }
    if (resolution->aloud && has_lost_its_gpus())
        log_line(LOG_ERROR, "refusing the GPU: the GPUs of slice '%q' are not here, as after a change of partition "
                            "mode (see vgpu doctor)", grant->name);
    else if (list.count && !usable_count && resolution->aloud)
        log_line(LOG_ERROR,
                 "refusing the GPU: " VISIBLE_VARIABLE "='%q' selects none of the slice's, '%q' (choose among those "
                 "with HIP_VISIBLE_DEVICES%s)",
                 visible ? visible : "", grant->visible_devices,
                 grant->flags & VGPU_GRANT_FROM_ENVIRONMENT ? ", or set " LEDGER_VARIABLE " for a separate slice" : "");
    process.hides_gpus = usable_count < list.count;

    struct strays strays = {0};
    struct vgpu_mask cus;
    vgpu_mask_parse(own_mask(resolution), 0, &cus, &strays.masks);
    for (uint32_t index = list.count; index < VGPU_MAX_GPUS; index++)
        if (own_indexed_limit(resolution, index))
            vgpu_mask_add(&strays.limits, index);
    return check_strays(resolution, 0, &list, &strays);
}

/* Only all slices together can oversubscribe. */
static bool apply_switches(const struct resolution *resolution)
{
    uint32_t own_priority;
    if (!settings_priority(&resolution->environment, &own_priority, resolution->problem) ||
        !settings_cu_reports(&resolution->environment, &process.cu_settings, resolution->problem))
        return false;
    process.has_lowered_priority = own_priority == VGPU_PRIORITY_LOW;
    process.oversubscribes = true;
    for (size_t depth = 0; depth < slices.count; depth++)
        process.oversubscribes &= slice_has_flag(&slices.list[depth], VGPU_GRANT_OVERSUBSCRIBE);
    return true;
}

static void announce(const struct gpu *gpu)
{
    char cus[256];
    vgpu_mask_format(&gpu->cus, cus, sizeof cus);
    uint64_t index = gpu->machine_index,
             limit_bytes = min_u64(*gpu->shares[0].limit_bytes, gpu->own_limit_bytes);
    if (limit_bytes == VGPU_UNLIMITED)
        log_line(LOG_INFO, "GPU %lu: no memory limit, CUs %s", index, cus);
    else
        log_line(LOG_INFO, "GPU %lu: limit %s, CUs %s", index, vgpu_size_text(limit_bytes).text, cus);
}

bool resolve_gpus(const struct library *library, bool aloud, struct vgpu_text *problem)
{
    struct resolution resolution = {slices_environment(library), aloud, problem};
    read_gpus(library);
    /* From the outside in, so that an inner mask is confined to the outer one. */
    for (size_t depth = slices.count; depth--;) {
        bool is_recorded = slices.list[depth].grant->flags & VGPU_GRANT_FROM_ENVIRONMENT;
        if (!(is_recorded ? apply_recorded_environment(&resolution, depth) : apply_grant(&resolution, depth)))
            return false;
    }
    for (struct gpu *gpu = process.gpus; gpu < process.gpus + process.gpu_count; gpu++) {
        gpu->is_granted = true;
        for (size_t depth = 0; depth < slices.count; depth++)
            gpu->is_granted &= gpu->shares[depth].limit_bytes != NULL;
    }
    if (!apply_own_variables(&resolution) || !apply_switches(&resolution))
        return false;
    for (struct gpu *gpu = process.gpus; gpu < process.gpus + process.gpu_count; gpu++) {
        if (!gpu->is_granted)
            continue;
        gpu->is_masked = vgpu_mask_count(&gpu->cus) < gpu->node.geometry.cu_count;
        gpu->total_bytes = topology_memory_bytes(library, &gpu->node);
        gpu->is_whole_card = topology_is_whole_card(library, &gpu->node, gpu->total_bytes);
        if (aloud)
            announce(gpu);
    }
    return true;
}
