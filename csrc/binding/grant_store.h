/* The control plane's atomic write to a grant. It needs libc and a signal handler, so it is no part of the shim. */
#ifndef VGPU_GRANT_STORE_H
#define VGPU_GRANT_STORE_H

#include "grant.h"

/* Changes one size or time, at once for every process that has the grant mapped. A file that is truncated at any moment
 * gives VGPU_ERROR_DAMAGED. */
int vgpu_grant_store(int fd, size_t offset, uint64_t value);

#endif
