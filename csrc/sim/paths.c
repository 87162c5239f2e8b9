/* Sends the paths of the GPU's device nodes and sysfs files into the machine's own tree. */
#include "driver.h"

#define SYSROOT "/sysroot"
#define RENDER_NODE "/dev/dri/renderD"
#define PROCESS_FOLDER "/kfd/kfd/proc"

static const char *const simulated_folders[] = {
    "/dev/kfd",           "/dev/dri",
    "/sys/class/kfd",     "/sys/devices/virtual/kfd",
    "/sys/class/drm",     "/sys/bus/pci/devices",
    "/sys/module/amdgpu", "/sys/bus/pci/drivers/amdgpu",
};

static bool is_within(const char *path, const char *folder)
{
    size_t length = strlen(folder);
    return strncmp(path, folder, length) == 0 && (path[length] == '\0' || path[length] == '/');
}

static bool is_simulated(const char *path)
{
    if (!starts_with(path, "/dev/") && !starts_with(path, "/sys/")) {
        return false;
    }
    for (size_t i = 0; i < COUNT(simulated_folders); i++) {
        if (is_within(path, simulated_folders[i])) {
            return true;
        }
    }
    return starts_with(path, "/sys/dev/char/226:");
}

/* VGPU_SIM_HIDDEN lists the render minors that this process lacks, as a container would. */
static bool is_hidden(const char *path)
{
    const char *list = starts_with(path, RENDER_NODE) ? getenv("VGPU_SIM_HIDDEN") : NULL;
    if (!list) {
        return false;
    }
    unsigned long minor = strtoul(path + strlen(RENDER_NODE), NULL, 10);
    while (*list) {
        char *end;
        if (strtoul(list, &end, 10) == minor) {
            return true;
        }
        list = *end ? end + 1 : end;
    }
    return false;
}

/* KFD's folder for each process exists only on demand. */
static void refresh_process_folders(const char *path)
{
    const char *rest = strstr(path, PROCESS_FOLDER);
    const struct machine *machine = rest ? this_machine() : NULL;
    if (machine) {
        rest += strlen(PROCESS_FOLDER);
        sysfs_refresh_processes(machine, (u32)strtoul(rest + strspn(rest, "/"), NULL, 10));
    }
}

/* The path to use in place of `path`; it may be written to `buffer`. */
const char *redirect(const char *path, char buffer[PATH_MAX])
{
    if (!path || !is_simulated(path) || !machine_folder()) {
        return path;
    }
    int saved_errno = errno;
    refresh_process_folders(path);
    bool fits = format_path(buffer, "%s" SYSROOT "%s%s", machine_folder(), path, is_hidden(path) ? ".hidden" : "");
    errno = saved_errno;
    return fits ? buffer : path;
}

/* What follows the machine's sysroot in `path`, or NULL. Programs arrive here through realpath, too. */
const char *inside_sysroot(const char *path)
{
    const char *folder = machine_folder();
    if (!path || !folder || !starts_with(path, folder) || !starts_with(path + strlen(folder), SYSROOT "/")) {
        return NULL;
    }
    return path + strlen(folder) + strlen(SYSROOT);
}
