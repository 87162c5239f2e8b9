/* HIP's queries: the hooks make them describe the slice. */
#include "cu_callers.h"
#include "cu_count.h"
#include "hip.h"
#include "hooks.h"
#include "loader/patch.h"
#include "memory/budget.h"
#include "size.h"

enum { HIP_ATTRIBUTE_CU_COUNT = 63, HIP_ATTRIBUTE_TOTAL_MEMORY = 84, HIP_ATTRIBUTE_PHYSICAL_CU_COUNT = 10015 };

/* The two revisions of hipDeviceProp_t, and where they have totalGlobalMem and multiProcessorCount. */
enum { R0000, R0600 };
static const struct {
    uint16_t total_offset, cu_count_offset;
} layouts[] = {[R0000] = {256, 336}, [R0600] = {288, 388}};

/* HIP calls some of its own queries, so correcting an answer twice must change nothing. */
static void report_total(const struct library *hip, int ordinal, uint64_t *total_bytes)
{
    const struct gpu *gpu = gpu_of_device(hip, ordinal);
    uint64_t limit_bytes = gpu ? budget_limit_bytes(gpu) : VGPU_UNLIMITED;
    if (limit_bytes != VGPU_UNLIMITED && (process.oversubscribes || limit_bytes < *total_bytes))
        *total_bytes = limit_bytes;
}

static int memory_info(uint64_t *free_bytes, uint64_t *total_bytes, SITE_AFTER_2)
{
    const struct library *hip = site->library;
    int ordinal = current_device(hip);
    int status = call_real(site, (word)free_bytes, (word)total_bytes, 0, 0, 0);
    if (status != HIP_SUCCESS)
        return status;
    if (total_bytes)
        report_total(hip, ordinal, total_bytes);
    /* ROCm 5 keeps its own count of free memory. */
    struct gpu *gpu = free_bytes && !hip->asks_hsa_for_free_memory ? gpu_of_device(hip, ordinal) : NULL;
    if (gpu && budget_limit_bytes(gpu) != VGPU_UNLIMITED)
        *free_bytes = process.oversubscribes ? budget_room_bytes(gpu) : budget_free_bytes(hip, gpu, *free_bytes);
    /* A loan or a resize may have come between the two. */
    if (free_bytes && total_bytes)
        *free_bytes = min_u64(*free_bytes, *total_bytes);
    return status;
}

/* `is_physical` asks for the count without ROC_GLOBAL_CU_MASK. */
static void report_cu_count(const struct library *hip, int ordinal, const void *caller, bool is_physical, int *count)
{
    const struct gpu *gpu = gpu_of_device(hip, ordinal);
    if (!gpu || !gpu->is_masked || library_hip_at(caller))
        return;
    const struct hip_cu_counts *counts = &hip->device_cus[ordinal];
    if (is_physical)
        *count = (int)(cu_count_for(gpu, caller) / counts->cus_per_unit);
    else if (!counts->is_narrowed && cu_caller_gets_card_count(caller))
        *count = (int)(gpu->node.geometry.cu_count / counts->cus_per_unit);
    else
        *count = (int)min_u64((uint64_t)*count, counts->reported_cus / counts->cus_per_unit);
}

static int device_total(uint64_t *total_bytes, int ordinal, SITE_AFTER_2)
{
    int status = call_real(site, (word)total_bytes, (word)ordinal, 0, 0, 0);
    if (status == HIP_SUCCESS)
        report_total(site->library, ordinal, total_bytes);
    return status;
}

/* The hook's detail is the revision of the answer. */
static int device_properties(char *answer, int ordinal, SITE_AFTER_2)
{
    int status = call_real(site, (word)answer, (word)ordinal, 0, 0, 0);
    if (status != HIP_SUCCESS)
        return status;
    report_total(site->library, ordinal, (uint64_t *)(answer + layouts[site->detail].total_offset));
    report_cu_count(site->library, ordinal, __builtin_return_address(0), false,
                    (int *)(answer + layouts[site->detail].cu_count_offset));
    return status;
}

static int device_attribute(int *value, int attribute, int ordinal, SITE_AFTER_3)
{
    int status = call_real(site, (word)value, (word)attribute, (word)ordinal, 0, 0);
    bool is_physical = attribute == HIP_ATTRIBUTE_PHYSICAL_CU_COUNT;
    if (status == HIP_SUCCESS && (attribute == HIP_ATTRIBUTE_CU_COUNT || is_physical))
        report_cu_count(site->library, ordinal, __builtin_return_address(0), is_physical, value);
    if (status != HIP_SUCCESS || attribute != HIP_ATTRIBUTE_TOTAL_MEMORY)
        return status;
    /* An int holds no card's size: HIP clamps it, or in old versions cuts it off. */
    uint64_t total_bytes = INT32_MAX;
    report_total(site->library, ordinal, &total_bytes);
    *value = (int)min_u64(total_bytes, INT32_MAX);
    return status;
}

void hook_hip_reports(struct library *library, struct image *image)
{
    const struct hook hooks[] = {
        {"hipMemGetInfo", memory_info, 0},
        {"hipDeviceTotalMem", device_total, 0},
        {"hipGetDeviceProperties", device_properties, R0000},
        {"hipGetDevicePropertiesR0000", device_properties, R0000},
        {"hipGetDevicePropertiesR0600", device_properties, R0600},
        {"hipDeviceGetAttribute", device_attribute, 0},
    };
    patch_exports(library, image, hooks, COUNT_OF(hooks));
}
