/* Compute queues get the slice's CUs and priority on their way to the driver. */
#ifndef VGPU_QUEUES_H
#define VGPU_QUEUES_H

#include "grant/process.h"
#include "kernel.h"

/* For the calls that create, change or destroy a queue. Returns as ioctl does. */
int queues_call(const struct driver_call *call, unsigned number);

/* Whether the process may have a queue that takes no mask. If so, it counts as using every CU from now on. */
bool queues_admit_unmaskable(const struct driver_call *call, struct gpu *gpu);

#endif
