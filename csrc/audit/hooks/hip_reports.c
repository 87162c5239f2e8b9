/* HIP's queries: the hooks make them describe the slice. */
#include "hip.h"
#include "hooks.h"
#include "loader/patch.h"
#include "memory/budget.h"
#include "size.h"

enum { HIP_ATTRIBUTE_TOTAL_MEMORY = 84 };

/* Where hipDeviceProp_t has totalGlobalMem. */
enum { TOTAL_OFFSET_R0000 = 256, TOTAL_OFFSET_R0600 = 288 };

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
    return status;
}

/* The hook's detail is where the total lies in the answer. */
static int describe_device(char *answer, int ordinal, SITE_AFTER_2)
{
    int status = call_real(site, (word)answer, (word)ordinal, 0, 0, 0);
    if (status == HIP_SUCCESS)
        report_total(site->library, ordinal, (uint64_t *)(answer + site->detail));
    return status;
}

static int device_attribute(int *value, int attribute, int ordinal, SITE_AFTER_3)
{
    int status = call_real(site, (word)value, (word)attribute, (word)ordinal, 0, 0);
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
        {"hipDeviceTotalMem", describe_device, 0},
        {"hipGetDeviceProperties", describe_device, TOTAL_OFFSET_R0000},
        {"hipGetDevicePropertiesR0000", describe_device, TOTAL_OFFSET_R0000},
        {"hipGetDevicePropertiesR0600", describe_device, TOTAL_OFFSET_R0600},
        {"hipDeviceGetAttribute", device_attribute, 0},
    };
    patch_exports(library, image, hooks, COUNT_OF(hooks));
}
