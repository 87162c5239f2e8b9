/* ROCR_VISIBLE_DEVICES, read as ROCr reads it. */
#ifndef VGPU_VISIBLE_H
#define VGPU_VISIBLE_H

#include "text.h"

/* Writes to `selected` the indices of the GPUs that `string` selects, in its order, and returns how many there are.
 * Both arrays have `gpu_count` entries. NULL selects all. A token that is invalid, ambiguous or repeated ends the list.
 */
uint32_t vgpu_visible_select(const char *string, const uint64_t *unique_ids, uint32_t gpu_count, uint32_t *selected);

#endif
