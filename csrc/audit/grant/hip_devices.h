/* Keeps the HIP_VISIBLE_DEVICES that vgpu exported from getting in a launcher's way.
 *
 * Ray needs that variable beside ROCR_VISIBLE_DEVICES. But once it is set, HIP ignores CUDA_VISIBLE_DEVICES, vLLM
 * raises if the two differ, and PyTorch raises if it lists more GPUs than ROCR_VISIBLE_DEVICES. While it equals
 * VGPU_DEFAULT_HIP_VISIBLE_DEVICES, no program has chosen it, and the shim makes the pair follow those two. */
#ifndef VGPU_HIP_DEVICES_H
#define VGPU_HIP_DEVICES_H

#include "loader/library.h"

/* For what the parent set. Call it after slices_enter, before any of the program's code. */
void hip_devices_update_at_start(char **environment);

/* Call it as HIP is loaded. */
void hip_devices_update_at_load(void);

/* For what the program has set since. Call it as HIP starts ROCr. */
void hip_devices_update_for_hip(const struct library *rocr);

#endif
