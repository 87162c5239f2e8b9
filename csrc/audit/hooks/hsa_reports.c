/* HSA's queries: the hooks decide which GPUs exist and how large they are. */
#include "cu_count.h"
#include "grant/slices.h"
#include "hooks.h"
#include "hsa.h"
#include "loader/patch.h"
#include "log.h"
#include "memory/budget.h"
#include "size.h"

enum { HSA_SEGMENT_GLOBAL = 0 };

/* A pool and a region are the same object, with nearly the same attributes. */
enum { POOL_SEGMENT = 0, POOL_SIZE = 2, REGION_LARGEST_ALLOCATION = 4, POOL_LARGEST_ALLOCATION = 16 };

/* NULL for a CPU, and for a GPU outside the slice. */
static struct gpu *gpu_of_agent(const struct library *rocr, uint64_t agent)
{
    uint32_t gpu_id = 0, domain = 0, location = 0;
    if (!process_is_joined() || !is_gpu(rocr, agent))
        return NULL;
    if (agent_info(rocr, agent, AGENT_GPU_ID, &gpu_id))
        return process_gpu(gpu_id);
    agent_info(rocr, agent, AGENT_PCI_DOMAIN, &domain);
    return agent_info(rocr, agent, AGENT_PCI_LOCATION, &location) ? process_gpu_at(domain, location) : NULL;
}

struct agent_filter {
    const struct library *rocr;
    visitor visit;
    void *data;
};

static int visit_if_in_slice(uint64_t agent, void *data)
{
    const struct agent_filter *filter = data;
    if (is_gpu(filter->rocr, agent) && !gpu_of_agent(filter->rocr, agent))
        return HSA_SUCCESS;
    return filter->visit(agent, filter->data);
}

__attribute__((noinline)) static int iterate_slices_agents(visitor visit, void *data, const struct site *site)
{
    struct agent_filter filter = {site->library, visit, data};
    return call_real(site, (word)visit_if_in_slice, (word)&filter, 0, 0, 0);
}

/* A GPU that refused every allocation would crash the runtime, so it does not exist. With none to hide this is a tail
 * call: the unwinder cannot pass a frame of an auditor's, and the visitor may throw. */
static int iterate_agents(visitor visit, void *data, SITE_AFTER_2)
{
    if (visit && process.hides_gpus)
        return iterate_slices_agents(visit, data, site);
    return call_real(site, (word)visit, (word)data, 0, 0, 0);
}

/* HIP asks each GPU for its CU count as it numbers them, whatever HIP_VISIBLE_DEVICES says. */
static void note_hip_device(struct library *hip, uint32_t gpu_id, struct hip_cu_counts counts)
{
    for (uint32_t ordinal = 0; ordinal < hip->device_count; ordinal++)
        if (hip->device_gpu_ids[ordinal] == gpu_id)
            return;
    if (hip->device_count == COUNT_OF(hip->device_gpu_ids))
        return;
    hip->device_cus[hip->device_count] = counts;
    hip->device_gpu_ids[hip->device_count++] = gpu_id;
}

/* HIP derives occupancy and the bound on cooperative grids from this count, so it never hears the card's. Callers
 * that get the card's count get it from HIP's own queries. */
static void report_cu_count_to_hip(const struct library *rocr, const struct gpu *gpu, struct library *hip,
                                   uint32_t *cu_count)
{
    struct hip_cu_counts counts = cu_count_for_hip(rocr, gpu);
    note_hip_device(hip, gpu->node.gpu_id, counts);
    /* With HSA_COOP_CU_COUNT=1, ROCr's own figure for an MI200 is below the card's. */
    if (gpu->is_masked && (*cu_count == gpu->node.geometry.cu_count || counts.told_cus < *cu_count))
        *cu_count = counts.told_cus;
}

/* A cooperative grid that does not fit on its CUs at once waits for ever at its barrier. */
static void report_cooperation_to_hip(const struct library *rocr, const struct gpu *gpu, bool *is_supported)
{
    if (gpu->is_best_effort)
        *is_supported = false;
    if (!*is_supported || !gpu->is_masked || !cu_count_for_hip(rocr, gpu).can_overfill)
        return;
    *is_supported = false;
    log_line(LOG_WARNING,
             "cooperative launches are off on GPU %lu: with this ROC_GLOBAL_CU_MASK, HIP would allow grids that do not "
             "fit (unset it, or select at most %lu CUs, as many on each XCD)",
             gpu->machine_index, (uint64_t)cu_count_fillable(gpu, &gpu->cus));
}

static void report_free(const struct library *rocr, struct gpu *gpu, struct library *hip, uint64_t *free_bytes)
{
    if (hip)
        hip->asks_hsa_for_free_memory = true;
    if (budget_limit_bytes(gpu) != VGPU_UNLIMITED)
        *free_bytes =
            hip && process.oversubscribes ? budget_room_bytes(gpu) : budget_free_bytes(rocr, gpu, *free_bytes);
}

static int agent_get_info(uint64_t agent, int attribute, void *value, SITE_AFTER_3)
{
    if (attribute != AGENT_CU_COUNT && attribute != AGENT_COOPERATIVE_CU_COUNT && attribute != AGENT_COOPERATES &&
        attribute != AGENT_FREE_MEMORY)
        return call_real(site, agent, (word)attribute, (word)value, 0, 0);
    struct mark_scope scope = mark_enter(MARK_ASKING_FREE);
    int status = call_real(site, agent, (word)attribute, (word)value, 0, 0);
    mark_leave(scope);
    struct gpu *gpu = status == HSA_SUCCESS ? gpu_of_agent(site->library, agent) : NULL;
    if (!gpu)
        return status;
    const void *caller = __builtin_return_address(0);
    struct library *hip = library_hip_at(caller);
    uint32_t *cu_count = value;
    if (attribute == AGENT_FREE_MEMORY)
        report_free(site->library, gpu, hip, value);
    else if (hip && attribute == AGENT_COOPERATES)
        report_cooperation_to_hip(site->library, gpu, value);
    else if (hip)
        report_cu_count_to_hip(site->library, gpu, hip, cu_count);
    else if (gpu->is_masked && attribute == AGENT_CU_COUNT)
        *cu_count = cu_count_for(gpu, caller);
    else if (gpu->is_masked && attribute == AGENT_COOPERATIVE_CU_COUNT)
        *cu_count = (uint32_t)min_u64(*cu_count, cu_count_fillable(gpu, &gpu->cus));
    return status;
}

struct pool_search {
    const struct library *rocr;
    uint64_t pool;
    struct gpu *gpu;
};

static int stop_at_pool(uint64_t pool, void *data)
{
    return pool == ((struct pool_search *)data)->pool ? HSA_BREAK : HSA_SUCCESS;
}

static int stop_at_owner(uint64_t agent, void *data)
{
    struct pool_search *search = data;
    int (*iterate_pools)(uint64_t, visitor, void *) = search->rocr->helpers[HSA_ITERATE_POOLS];
    struct gpu *gpu = gpu_of_agent(search->rocr, agent);
    if (!gpu || iterate_pools(agent, stop_at_pool, search) != HSA_BREAK)
        return HSA_SUCCESS;
    search->gpu = gpu;
    return HSA_BREAK;
}

/* HIP keeps the first size that it hears as its largest allocation, which would outlast a resize. So HIP hears the
 * card's, and its own answers are corrected. */
static int pool_get_info(uint64_t pool, int attribute, uint64_t *size_bytes, SITE_AFTER_3)
{
    int status = call_real(site, pool, (word)attribute, (word)size_bytes, 0, 0);
    int (*iterate)(visitor, void *) = site->library->helpers[HSA_ITERATE_AGENTS];
    uint32_t segment = HSA_SEGMENT_GLOBAL;
    if (status != HSA_SUCCESS || (attribute != POOL_SIZE && (uint64_t)attribute != site->detail) ||
        library_hip_at(__builtin_return_address(0)) || !iterate || !site->library->helpers[HSA_ITERATE_POOLS] ||
        call_real(site, pool, POOL_SEGMENT, (word)&segment, 0, 0) != HSA_SUCCESS || segment != HSA_SEGMENT_GLOBAL)
        return status;
    struct pool_search search = {site->library, pool, NULL};
    iterate(stop_at_owner, &search);
    if (search.gpu)
        *size_bytes = min_u64(*size_bytes, budget_limit_bytes(search.gpu));
    return status;
}

/* The driver hooks apply the mask. ROCr would intersect it with the program's stream masks, which count from the
 * slice's first CU. ROCr counts the machine's GPUs, so a list that counts the slice's is translated, and a child that
 * lost its list gets the slice's back. */
const char *rocr_getenv_hook(const char *name, SITE_AFTER_1)
{
    if (vgpu_equal(name, MASK_VARIABLE))
        return NULL;
    const char *value = ((const char *(*)(const char *))site->real)(name);
    /* With it, an APU's memory would come from /dev/udmabuf and reach KFD as an import, which is not charged. */
    if (value && !vgpu_equal(value, "0") && vgpu_equal(name, "HSA_USE_UDMABUF")) {
        log_line(LOG_WARNING, "ignoring HSA_USE_UDMABUF: that memory would not count towards the limit (unset it)");
        return "0";
    }
    if (vgpu_equal(name, VISIBLE_VARIABLE))
        return process_visible_devices(site->library, value);
    return value;
}

void hook_hsa_reports(struct library *library, struct image *image)
{
    const struct hook hooks[] = {
        {"hsa_iterate_agents", iterate_agents, 0},
        {"hsa_agent_get_info", agent_get_info, 0},
        {"hsa_amd_memory_pool_get_info", pool_get_info, POOL_LARGEST_ALLOCATION},
        {"hsa_region_get_info", pool_get_info, REGION_LARGEST_ALLOCATION},
    };
    library->helpers[HSA_AGENT_GET_INFO] = image_function(image, "hsa_agent_get_info");
    library->helpers[HSA_ITERATE_AGENTS] = image_function(image, "hsa_iterate_agents");
    library->helpers[HSA_ITERATE_POOLS] = image_function(image, "hsa_amd_agent_iterate_memory_pools");
    patch_exports(library, image, hooks, COUNT_OF(hooks));
}
