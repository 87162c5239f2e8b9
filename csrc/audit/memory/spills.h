/* Memory that is under no limit and only reported: the runtime's spills into host memory, and pinned host memory. */
#ifndef VGPU_SPILLS_H
#define VGPU_SPILLS_H

#include "grant/process.h"

/* Each returns a charge for budget_refund. */
struct charge spills_note(const struct gpu *gpu, uint64_t bytes);
struct charge spills_note_pinned(uint64_t bytes);

void spills_forget(const struct charge *charge);

#endif
