/* How this process was started, and starting it again. */
#ifndef VGPU_COMMAND_H
#define VGPU_COMMAND_H

#include "text.h"

struct vgpu_command {
    char **arguments, **environment;
    uint64_t *auxiliary_vector;
};

/* From the arguments that glibc gives an initialiser, before any code has changed the environment. */
struct vgpu_command vgpu_command_of(char **arguments, char **environment);

/* The entry of this type in the auxiliary vector, or else its end marker, whose type is 0. */
uint64_t *vgpu_command_auxiliary(const struct vgpu_command *command, uint64_t type);

/* The path that was executed, which for a script is the script's. NULL if the kernel did not say. */
const char *vgpu_command_path(const struct vgpu_command *command);

const char *vgpu_variable(char *const *environment, const char *name);

/* Executes the program again, with `item` added to the end of the colon-separated list in the variable `name`. Safe
 * only while none of the program's code has run. Returns if it cannot: for a setuid program, or after `ld.so PROGRAM`.
 */
void vgpu_command_restart(const struct vgpu_command *command, const char *name, const char *item);

#endif
