/* Works out, for each GPU of the machine, what this process may have of it. */
#ifndef VGPU_RESOLVE_H
#define VGPU_RESOLVE_H

#include "loader/library.h"

/* Fills in the GPUs and settings of `process`, from the grants and from the variables as they are now. Only `aloud`
 * does it log its warnings. False, with the cause in `problem`, if the GPU is to be refused. */
bool resolve_gpus(const struct library *library, bool aloud, struct vgpu_text *problem);

/* A process's ROCR_VISIBLE_DEVICES, which may be NULL, as ROCr must read it. Call it under `process.lock`, once the
 * GPUs have been read. */
const char *resolve_visible_devices(const char *value);

#endif
