/* ROCm SMI knows a GPU by its index, so every function that takes or gives one is hooked. */
#include "hooks.h"
#include "loader/patch.h"
#include "smi.h"

enum { RSMI_INSUFFICIENT_SIZE = 11 };

/* Which arguments of a function are indices. */
enum { FIRST = 1, SECOND = 2 };

/* Asking for a PCI id takes a lock that all processes share, so the ids are kept from one rsmi_init to the next.
 * Threads that get here together store the same values. */
static uint32_t read_pci_ids(struct library *library)
{
    uint32_t count = __atomic_load_n(&library->smi_device_count, __ATOMIC_ACQUIRE);
    int (*get_count)(uint32_t *) = library->helpers[RSMI_DEVICE_COUNT];
    int (*get_pci_id)(uint32_t, uint64_t *) = library->helpers[RSMI_PCI_ID];
    if (count || get_count(&count) != SMI_SUCCESS)
        return count;
    count = (uint32_t)min_u64(count, COUNT_OF(library->smi_pci_ids));
    bool has_all = true;
    for (uint32_t index = 0; index < count; index++) {
        uint64_t pci_id = UINT64_MAX;
        has_all &= get_pci_id(index, &pci_id) == SMI_SUCCESS;
        __atomic_store_n(&library->smi_pci_ids[index], pci_id, __ATOMIC_RELAXED);
    }
    if (has_all)
        __atomic_store_n(&library->smi_device_count, count, __ATOMIC_RELEASE);
    return count;
}

static int start_or_stop(word flags, SITE_AFTER_1)
{
    int status = smi_call(site, flags, 0, 0, 0, 0);
    __atomic_store_n(&site->library->smi_device_count, 0, __ATOMIC_RELEASE);
    return status;
}

static void list_devices(struct library *library, struct smi_list *list)
{
    list->count = 0;
    for (uint32_t index = 0, count = read_pci_ids(library); index < count; index++)
        smi_list_add(list, index, smi_gpu_at(library, library->smi_pci_ids[index]).position);
}

/* An index past the slice's GPUs becomes one that the library itself rejects. */
static word real_index(struct library *library, word index)
{
    struct smi_list list;
    list_devices(library, &list);
    return (uint32_t)index < list.count ? list.devices[(uint32_t)index] : UINT32_MAX;
}

static int count_devices(uint32_t *count, SITE_AFTER_1)
{
    int status = smi_call(site, (word)count, 0, 0, 0, 0);
    if (status == SMI_SUCCESS && smi_shows_slice(site, __builtin_return_address(0))) {
        struct smi_list list;
        list_devices(site->library, &list);
        *count = list.count;
    }
    return status;
}

static int with_indices(word a, word b, word c, word d, word e, SITE_AFTER_5)
{
    if (smi_shows_slice(site, __builtin_return_address(0))) {
        a = site->detail & FIRST ? real_index(site->library, a) : a;
        b = site->detail & SECOND ? real_index(site->library, b) : b;
    }
    return smi_call(site, a, b, c, d, e);
}

/* The hook's detail is true for the total, and false for the use. */
static int memory_figure(word index, word type, uint64_t *bytes, SITE_AFTER_3)
{
    struct library *library = site->library;
    if (!smi_shows_slice(site, __builtin_return_address(0)))
        return smi_call(site, index, type, (word)bytes, 0, 0);
    index = real_index(library, index);
    int status = smi_call(site, index, type, (word)bytes, 0, 0);
    if (status == SMI_SUCCESS && bytes && smi_is_vram(type) && index != UINT32_MAX)
        *bytes = (site->detail ? smi_total_bytes : smi_used_bytes)(library, library->smi_pci_ids[index], *bytes);
    return status;
}

static int process_gpus(word pid, uint32_t *indices, uint32_t *count, SITE_AFTER_3)
{
    if (!count || !smi_shows_slice(site, __builtin_return_address(0)))
        return smi_call(site, pid, (word)indices, (word)count, 0, 0);
    struct smi_list list;
    list_devices(site->library, &list);
    return smi_process_gpus(site, &list, pid, indices, count, RSMI_INSUFFICIENT_SIZE);
}

/* An event starts with its GPU's index, but its size differs between releases. So each call gets one event. */
static int next_event(word timeout_ms, uint32_t *count, uint32_t *index, SITE_AFTER_3)
{
    if (!count || !*count || !index || !smi_shows_slice(site, __builtin_return_address(0)))
        return smi_call(site, timeout_ms, (word)count, (word)index, 0, 0);
    *count = 1;
    int status = smi_call(site, timeout_ms, (word)count, (word)index, 0, 0);
    if (status == SMI_SUCCESS && *count) {
        struct smi_list list;
        list_devices(site->library, &list);
        *index = smi_list_find(&list, *index);
    }
    return status;
}

static bool is_hooked_by_prefix(const char *name, const struct hook *others, size_t other_count)
{
    static const char take_handles[][32] = {"counter_destroy", "supported_func_iterator_close",
                                            "supported_variant_iterator_open"};
    const char *rest = vgpu_after(name, "rsmi_dev_");
    for (size_t i = 0; rest && i < COUNT_OF(take_handles); i++)
        if (vgpu_equal(rest, take_handles[i]))
            return false;
    for (size_t i = 0; rest && i < other_count; i++)
        if (vgpu_equal(name, others[i].name))
            return false;
    return rest;
}

void hook_rocm_smi(struct library *library, struct image *image)
{
    const struct hook hooks[] = {
        {"rsmi_init", start_or_stop, 0},
        {"rsmi_shut_down", start_or_stop, 0},
        {"rsmi_num_monitor_devices", count_devices, 0},
        {"rsmi_dev_memory_total_get", memory_figure, true},
        {"rsmi_dev_memory_usage_get", memory_figure, false},
        {"rsmi_compute_process_gpus_get", process_gpus, 0},
        {"rsmi_compute_process_info_by_device_get", with_indices, SECOND},
        {"rsmi_counter_available_counters_get", with_indices, FIRST},
        {"rsmi_event_notification_get", next_event, 0},
        {"rsmi_event_notification_init", with_indices, FIRST},
        {"rsmi_event_notification_mask_set", with_indices, FIRST},
        {"rsmi_event_notification_stop", with_indices, FIRST},
        {"rsmi_is_P2P_accessible", with_indices, FIRST | SECOND},
        {"rsmi_minmax_bandwidth_get", with_indices, FIRST | SECOND},
        {"rsmi_perf_determinism_mode_set", with_indices, FIRST},
        {"rsmi_ras_feature_info_get", with_indices, FIRST},
        {"rsmi_topo_get_link_type", with_indices, FIRST | SECOND},
        {"rsmi_topo_get_link_weight", with_indices, FIRST | SECOND},
        {"rsmi_topo_get_numa_node_number", with_indices, FIRST},
        {"rsmi_topo_get_p2p_status", with_indices, FIRST | SECOND},
        {"rsmi_topo_numa_affinity_get", with_indices, FIRST},
        {"rsmi_utilization_count_get", with_indices, FIRST},
    };
    library->helpers[RSMI_DEVICE_COUNT] = image_function(image, "rsmi_num_monitor_devices");
    library->helpers[RSMI_PCI_ID] = image_function(image, "rsmi_dev_pci_id_get");
    /* AMD SMI contains ROCm SMI. Its older releases export all of it, and newer ones two stray functions. */
    if (!library->helpers[RSMI_DEVICE_COUNT] || !library->helpers[RSMI_PCI_ID])
        return;
    patch_exports(library, image, hooks, COUNT_OF(hooks));

    /* The rsmi_dev_ functions, of which each release has its own hundred or two, take an index first. */
    for (size_t i = 0, count = image_symbol_count(image); i < count; i++) {
        const char *name = image->strings + image->symbols[i].name;
        if (is_hooked_by_prefix(name, hooks, COUNT_OF(hooks)) && image_find(image, name, NULL) == &image->symbols[i])
            patch_exports(library, image, &(struct hook){name, with_indices, FIRST}, 1);
    }
}
