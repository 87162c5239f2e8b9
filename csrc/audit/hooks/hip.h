/* What the hooks in HIP share. */
#ifndef VGPU_HIP_H
#define VGPU_HIP_H

#include "grant/process.h"
#include "loader/library.h"

enum { HIP_SUCCESS = 0 };

static inline int call_helper(const struct library *hip, enum helper helper, word a, word b, word c)
{
    int (*function)(word, word, word) = hip->helpers[helper];
    return function ? function(a, b, c) : -1;
}

/* Also starts the runtime. -1 if there is no device. */
static inline int current_device(const struct library *hip)
{
    int ordinal = -1;
    return call_helper(hip, HIP_GET_DEVICE, (word)&ordinal, 0, 0) == HIP_SUCCESS ? ordinal : -1;
}

/* A forked child inherits a started runtime but no slot. It can still get managed memory, so it joins here. */
static inline struct gpu *gpu_of_device(const struct library *hip, int ordinal)
{
    if ((uint32_t)ordinal >= hip->device_count || !process_join(hip))
        return NULL;
    return process_gpu(hip->device_gpu_ids[ordinal]);
}

#endif
