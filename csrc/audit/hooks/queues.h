/* Compute queues get the slice's CUs and priority on their way to the driver. Each returns as ioctl does. */
#ifndef VGPU_QUEUES_H
#define VGPU_QUEUES_H

#include "kernel.h"

int queues_create(const struct driver_call *call);
int queues_update(const struct driver_call *call);
int queues_set_mask(const struct driver_call *call);
int queues_destroy(const struct driver_call *call);

#endif
