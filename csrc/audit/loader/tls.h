/* With any auditor, glibc sizes static TLS before it has seen the program's libraries. One that needs much of it then
 * fails to load, and an allocator with dynamic TLS calls itself without end. jemalloc is either, by how it was built.
 */
#ifndef VGPU_TLS_H
#define VGPU_TLS_H

#include "command.h"
#include "image.h"

/* For each library that the program starts with. If there is too little room, this starts the program again with more;
 * none of its code has run yet.
 * False if the library aligns its static TLS so that no audited program can start with it. */
bool tls_make_room(const struct image *image, const struct vgpu_command *command);

#endif
