/* How this library replaces a function of libc. Include this before any other header.
 *
 * The library stands in for the kernel, so it comes last in LD_PRELOAD, and a plain system call is made
 * directly. That needs no dlsym, and is safe in signal handlers and before constructors have run.
 */
#ifndef VGPU_SIM_HOOK_H
#define VGPU_SIM_HOOK_H

/* With these, libc's headers would define or rename the very functions that are defined here. */
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#undef _TIME_BITS
#ifndef __NO_INLINE__
#define __NO_INLINE__ 1
#endif

#include "driver.h"

/* Assembler names spare each definition from matching the prototype of every libc version. */
#define HOOK(type, name, ...) \
    EXPORT type hook_##name(__VA_ARGS__) __asm__(#name); \
    type hook_##name(__VA_ARGS__)
#define ALSO(alias_name, name) \
    EXPORT extern __typeof__(hook_##name) hook_##alias_name __asm__(#alias_name) __attribute__((alias(#name)))

#endif
