/* The driver's calls that make, share and free buffers. */
#ifndef VGPU_ALLOCATIONS_H
#define VGPU_ALLOCATIONS_H

#include "grant/process.h"
#include "kernel.h"

/* Each serves the call if its number is that of such a call, and otherwise forwards it. */
int allocations_kfd_call(const struct driver_call *call, unsigned number);
int allocations_drm_call(const struct driver_call *call, unsigned number);

/* GEM_CREATE on one of the slice's GPUs. */
int allocations_create_by_drm(const struct driver_call *call, struct gpu *gpu);

#endif
