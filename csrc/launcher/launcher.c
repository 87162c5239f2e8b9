/*
 * The `vgpu-run` on PATH. It starts the Python script beside it, with Python's variables renamed.
 *
 * Those variables are meant for the workload. Python obeys them before any of vgpu's code runs, and a
 * PYTHONHOME of another installation ends it there. The script gives them their names back.
 */
#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#define SCRIPT ".vgpu-run.py"
#define HELD_PREFIX "VGPU_HELD_"
#define OWN_FAILURE 125

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* These only forbid something, or say where bytecode may be written. */
static bool is_ours_too(const char *variable)
{
    return starts_with(variable, "PYTHONNOUSERSITE=") || starts_with(variable, "PYTHONPYCACHEPREFIX=") ||
           starts_with(variable, "PYTHONDONTWRITEBYTECODE=");
}

static _Noreturn void fail(const char *action, const char *path)
{
    (void)fprintf(stderr, "vgpu-run: cannot %s %s: %s (reinstall vgpu; link to vgpu-run, do not copy it)\n", action, path,
                  strerror(errno));
    _exit(OWN_FAILURE);
}

static void hold_python_variables(void)
{
    for (char **variable = environ; *variable; variable++) {
        if (starts_with(*variable, "PYTHON") && !is_ours_too(*variable) &&
            asprintf(variable, HELD_PREFIX "%s", *variable) < 0)
            fail("rename", "Python's variables");
    }
}

/* Replaces the last part of `path`, or all of it if `name` is absolute. */
static char *beside(const char *path, const char *name)
{
    const char *slash = *name == '/' ? NULL : strrchr(path, '/');
    char *joined;

    if (asprintf(&joined, "%.*s%s", slash ? (int)(slash + 1 - path) : 0, path, name) < 0)
        fail("find", name);
    return joined;
}

/* Follows links one at a time, since the last may lead into an installer's cache, where no script is ready. */
static char *find_script(void)
{
    for (char *own_path = beside("", (const char *)getauxval(AT_EXECFN)), *linked;; own_path = linked) {
        char target[PATH_MAX] = "", *script = beside(own_path, SCRIPT);
        bool is_last = access(script, F_OK) == 0 || readlink(own_path, target, sizeof target - 1) < 0;

        linked = is_last ? NULL : beside(own_path, target);
        free(own_path);
        if (is_last)
            return script;
        free(script);
    }
}

int main(int count, char **arguments)
{
    static char first_line[PATH_MAX];
    char *script = find_script();
    char **command = (char **)calloc((size_t)count + 3, sizeof *command);

    FILE *file = fopen(script, "re");
    if (!command || !file || !fgets(first_line, sizeof first_line, file))
        fail("read", script);
    first_line[strcspn(first_line, "\n")] = '\0';
    hold_python_variables();

    command[0] = first_line + strlen("#!");
    command[1] = script;
    memcpy((void *)(command + 2), (void *)(arguments + 1), (size_t)count * sizeof *command);
    /* pip writes the interpreter's path as it is, and the kernel would cut it at a space. */
    execv(command[0], command);
    /* Other installers write a line with arguments, which is the kernel's to split. */
    execv(script, command + 1);
    fail("start", command[0]);
}
