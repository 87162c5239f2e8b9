/* ROCR_VISIBLE_DEVICES, read as ROCr reads it. */
#ifndef VGPU_VISIBLE_H
#define VGPU_VISIBLE_H

#include "text.h"

/* Writes to `selected` the indices of the GPUs that `string` selects, in its order, and returns how many there are.
 * Both arrays have `gpu_count` entries. NULL selects all. A token that is invalid, ambiguous or repeated ends the list.
 */
uint32_t vgpu_visible_select(const char *string, const uint64_t *unique_ids, uint32_t gpu_count, uint32_t *selected);

/* The same inside a slice, whose GPUs are the `own_count` indices in `own`. An index counts the slice's GPUs, so that 0
 * is its first. It counts the machine's only where that selects more of the slice's, or all of them in their order. */
uint32_t vgpu_visible_select_in_slice(const char *string, const uint64_t *unique_ids, uint32_t gpu_count,
                                      const uint32_t *own, uint32_t own_count, uint32_t *selected);

#endif
