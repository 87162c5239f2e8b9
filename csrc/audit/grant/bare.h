/* With no slice folder, the first process turns its environment into a grant and keeps that in the ledger. */
#ifndef VGPU_BARE_H
#define VGPU_BARE_H

#include "settings.h"

/* One for each mount namespace, and so for each container, even where containers share /dev/shm. */
const char *bare_default_path(char *buffer, size_t capacity);

/* Returns a descriptor that holds the ledger, which has a grant in it. If nobody else held it, it starts afresh. */
int bare_hold_ledger(const char *path, bool is_default_path, const struct environment *environment);

#endif
