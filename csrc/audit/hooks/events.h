/* KFD's event calls, which give the shim its tick. */
#ifndef VGPU_EVENTS_H
#define VGPU_EVENTS_H

#include "kernel.h"

/* Returns as ioctl does. */
int events_call(const struct driver_call *call, unsigned number);

#endif
