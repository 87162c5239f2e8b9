/* Named in a container's /etc/ld.so.preload, which glibc reads whatever the environment. A process that has lost
 * LD_AUDIT, as after `env -i`, su or an SSH login, is started again with it. musl never reads that file. */
#include "command.h"
#include "region.h"

/* vgpu.containers mounts the slice here. */
#define SLICE_LINK "/.vgpu/" VGPU_LINK_NAME

static bool is_listed(const char *list, const char *item)
{
    while (list && *list) {
        const char *rest = vgpu_after(list, item);
        if (rest && (*rest == ':' || !*rest))
            return true;
        while (*list && *list++ != ':')
            continue;
    }
    return false;
}

/* It cannot loop: the new process has the link, or is setuid and so is never restarted. Such a program's children are
 * caught here in their turn. */
__attribute__((constructor)) static void rejoin_slice(int argc, char **argv, char **environment)
{
    (void)argc;
    if (is_listed(vgpu_variable(environment, "LD_AUDIT"), SLICE_LINK))
        return;
    struct vgpu_command command = vgpu_command_of(argv, environment);
    vgpu_command_restart(&command, "LD_AUDIT", SLICE_LINK);
}
