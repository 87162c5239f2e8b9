/* Puts hooks into a library before the loader relocates it. la_symbind64 would miss every -fno-plt caller. */
#ifndef VGPU_PATCH_H
#define VGPU_PATCH_H

#include "library.h"

/* Hooks functions that the library defines, for every caller and every way of binding, dlsym included. */
void patch_exports(struct library *library, struct image *image, const struct hook *hooks, size_t count);

/* Hooks functions that the library calls, for it alone, and notes the imports that `library` lists. */
void patch_imports(struct library *library, const struct image *image, const struct hook *hooks, size_t count);

/* Runs a hook in place of the library's first initialiser. Its site's `real` is that initialiser. */
void patch_initialiser(struct library *library, const struct image *image, const struct hook *hook);

/* Has the loader put the library's TLS into the static block, if there is room, as it would with no auditor. */
void patch_for_static_tls(const struct image *image);

/* Makes the loader give up on the library, by renaming its dependencies to one that does not exist. */
void patch_to_fail_loading(const struct image *image);

#endif
