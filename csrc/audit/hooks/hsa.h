/* What the hooks in ROCr, the HSA runtime, share. */
#ifndef VGPU_HSA_H
#define VGPU_HSA_H

enum { HSA_SUCCESS = 0, HSA_INVALID_ALLOCATION = 0x1003, HSA_INVALID_QUEUE = 0x1007, HSA_OUT_OF_RESOURCES = 0x1008 };

#endif
