/* After `vgpu setup --all-users`, every login has LOGIN_SHIM in LD_AUDIT. A process then starts in no slice, and enters
 * its user's when it first opens the GPU. vgpu.registry.logins is the other side. */
#ifndef VGPU_LOGIN_H
#define VGPU_LOGIN_H

#include "command.h"
#include "loader/library.h"

#define LOGIN_SHIM "/usr/local/lib/vgpu/vgpu-login.so"

/* False for root and system accounts, and after `vgpu setup --undo`. The first answer stands. */
bool login_is_limited(void);

/* At the start. Where nobody is to be limited, it keeps the shim from the programs that this one starts. */
void login_leave_if_unlimited(char **environment);

/* For a program that cannot start under an auditor, since nobody chose to run it so. It warns if given a library. */
void login_restart_without_shim(const struct vgpu_command *command, const char *library_path);

/* Gives the process its user's slice, or sets `slices.problem`. It may wait for the agent. */
void login_enter(const struct library *library);

#endif
