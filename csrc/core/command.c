#include "command.h"

enum { AUX_LOADER_BASE = 7, AUX_IS_SECURE = 23, AUX_EXECUTED_PATH = 31 };

struct vgpu_command vgpu_command_of(char **arguments, char **environment)
{
    /* Variables that the loader removed leave further null pointers before the vector. */
    char **cursor = environment;
    while (*cursor)
        cursor++;
    while (!*cursor)
        cursor++;
    return (struct vgpu_command){arguments, environment, (uint64_t *)cursor};
}

uint64_t *vgpu_command_auxiliary(const struct vgpu_command *command, uint64_t type)
{
    uint64_t *entry = command->auxiliary_vector;
    while (*entry && *entry != type)
        entry += 2;
    return entry;
}

static uint64_t auxiliary_value(const struct vgpu_command *command, uint64_t type)
{
    const uint64_t *entry = vgpu_command_auxiliary(command, type);
    return entry[0] ? entry[1] : 0;
}

const char *vgpu_command_path(const struct vgpu_command *command)
{
    return (const char *)auxiliary_value(command, AUX_EXECUTED_PATH);
}

static const char *value_if_named(const char *entry, const char *name)
{
    const char *rest = vgpu_after(entry, name);
    return rest && *rest == '=' ? rest + 1 : NULL;
}

const char *vgpu_variable(char *const *environment, const char *name)
{
    const char *value = NULL;
    for (; *environment && !value; environment++)
        value = value_if_named(*environment, name);
    return value;
}

/* By the path that was executed where that is possible, since the process is named after it. */
static void execute_again(const struct vgpu_command *command, char **environment)
{
    const char *path = vgpu_command_path(command);
    struct sys_stat executed = {0}, running = {0};
    char **arguments = command->arguments;
    if (path && sys_call(NR_STAT, (long)path, (long)&executed, 0, 0) == 0) {
        bool is_known = sys_call(NR_STAT, (long)"/proc/self/exe", (long)&running, 0, 0) == 0;
        bool is_binary = is_known && executed.device == running.device && executed.inode == running.inode;
        /* For a script, the kernel has put its interpreter, and perhaps one option, in front. */
        for (size_t i = 1; !is_binary && i <= 2 && arguments[0] && arguments[i]; i++)
            if (vgpu_equal(arguments[i], path))
                sys_call(NR_EXECVE, (long)path, (long)(arguments + i), (long)environment, 0);
        if (is_binary || !is_known)
            sys_call(NR_EXECVE, (long)path, (long)arguments, (long)environment, 0);
    }
    sys_call(NR_EXECVE, (long)"/proc/self/exe", (long)arguments, (long)environment, 0);
}

void vgpu_command_restart(const struct vgpu_command *command, const char *name, const char *item)
{
    if (!auxiliary_value(command, AUX_LOADER_BASE) || auxiliary_value(command, AUX_IS_SECURE))
        return;
    const char *list = vgpu_variable(command->environment, name);
    list = list ? list : "";
    size_t count = 0, text_bytes = vgpu_length(name) + vgpu_length(list) + vgpu_length(item) + sizeof "=:";
    while (command->environment[count])
        count++;
    size_t all_bytes = (count + 2) * sizeof(char *) + text_bytes;
    char **environment = sys_map_zeros(all_bytes), **next = environment;
    if (!environment)
        return;
    struct vgpu_text text = vgpu_text_in((char *)(environment + count + 2), text_bytes);
    vgpu_text_format(&text, "%s=%s%s%s", name, list, *list ? ":" : "", item);
    for (size_t i = 0; i < count; i++)
        if (!value_if_named(command->environment[i], name))
            *next++ = command->environment[i];
    *next = text.start;
    execute_again(command, environment);
    sys_unmap(environment, all_bytes);
}
