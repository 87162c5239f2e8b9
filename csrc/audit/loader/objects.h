/* Which file a caller's code comes from. The loader's own list may only be read under its lock, so this is a copy. */
#ifndef VGPU_OBJECTS_H
#define VGPU_OBJECTS_H

#include "image.h"

/* These run under the loader's lock. */
void objects_add(const struct loaded_object *object);
void objects_remove(const struct loaded_object *object);

/* Empty for the program itself, and NULL for code of no file. `address` must be a return address of this thread. */
const char *objects_path_at(const void *address);

/* Calls setenv in the libc that `object` uses, which must have been initialised. */
void objects_set_variable(const struct loaded_object *object, const char *name, const char *value, bool replaces);

#endif
