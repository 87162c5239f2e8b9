/* How many CUs a slice has, as HIP and its programs are told. All counts here are CUs, also where HIP counts pairs. */
#ifndef VGPU_CU_COUNT_H
#define VGPU_CU_COUNT_H

#include "grant/process.h"

/* For a query whose return address is `caller`: the CUs that a grid can fill at once, or the card's. */
uint32_t cu_count_for(const struct gpu *gpu, const void *caller);

/* The CUs that a grid can fill at once. Its blocks are dealt evenly to the XCDs, so the poorest XCD decides. */
uint32_t cu_count_fillable(const struct gpu *gpu, const struct vgpu_mask *cus);

/* What to tell HIP as it starts. `rocr` lends its libc, for HIP's variables. */
struct hip_cu_counts cu_count_for_hip(const struct library *rocr, const struct gpu *gpu);

#endif
