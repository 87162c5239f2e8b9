/* Refuses a runtime that reaches its GPUs without KFD, as under WSL: no limit or mask could be applied there. */
#include "grant/hip_devices.h"
#include "hooks.h"
#include "hsa.h"
#include "loader/patch.h"
#include "log.h"

static int stop_at_gpu(uint64_t agent, void *rocr)
{
    return is_gpu(rocr, agent) ? HSA_BREAK : HSA_SUCCESS;
}

/* The test is what the runtime did, not which libraries it has: ROCm for WSL has had several forms. */
static int start(SITE_AFTER_0)
{
    static bool has_said_why;
    struct library *rocr = site->library;
    int (*iterate)(visitor, void *) = rocr->helpers[HSA_ITERATE_AGENTS];
    int (*shut_down)(void) = rocr->helpers[HSA_SHUT_DOWN];
    if (library_hip_at(__builtin_return_address(0)))
        hip_devices_update_for_hip(rocr);
    int status = call_real(site, 0, 0, 0, 0, 0);
    if (status != HSA_SUCCESS || driver_has_seen_kfd() || !iterate || iterate(stop_at_gpu, rocr) != HSA_BREAK)
        return status;
    if (!__atomic_exchange_n(&has_said_why, true, __ATOMIC_RELAXED))
        log_line(LOG_ERROR, "refusing the GPU: this ROCm does not use /dev/kfd, so no limit can be enforced (WSL uses "
                            "/dev/dxg; run on Linux with the amdgpu driver, or outside the slice)");
    if (shut_down)
        shut_down();
    return HSA_OUT_OF_RESOURCES;
}

void hook_hsa_start(struct library *library, struct image *image)
{
    library->helpers[HSA_SHUT_DOWN] = image_function(image, "hsa_shut_down");
    patch_exports(library, image, &(struct hook){"hsa_init", start, 0}, 1);
}
