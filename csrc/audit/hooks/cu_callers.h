/* Which callers are told the card's CU count instead of the slice's. */
#ifndef VGPU_CU_CALLERS_H
#define VGPU_CU_CALLERS_H

#include "loader/image.h"

/* The path that this process was started by. It must last. */
void cu_callers_note_program(const char *path);

/* For each library that is loaded while the program runs. */
void cu_callers_note_library(const struct loaded_object *object);

/* `caller` is the return address of a query. The process must know its GPUs. */
bool cu_caller_gets_card_count(const void *caller);

#endif
