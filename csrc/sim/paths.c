/* Sends the paths of the GPU's device nodes and sysfs files into the machine's own tree. */
#include "driver.h"

#define SYSROOT "/sysroot"
#define RENDER_NODE "/dev/dri/renderD"
#define PROCESS_FOLDER "/kfd/kfd/proc"
#define DRM_NODE_LINK "226:" /* in /sys/dev/char */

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
    return starts_with(path, "/sys/dev/char/" DRM_NODE_LINK);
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

static bool read_link(const char *link, char path[PATH_MAX])
{
    int saved_errno = errno;
    long length = syscall(SYS_readlinkat, AT_FDCWD, link, path, PATH_MAX - 1);
    errno = saved_errno;
    path[length > 0 ? length : 0] = '\0';
    return length > 0;
}

static bool path_of(int fd, char path[PATH_MAX])
{
    char link[32];
    (void)snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return read_link(link, path);
}

/* The name in /dev of the node that /proc/PID/fd/FD leads to, or NULL. AMD SMI finds the GPU's users by it. */
const char *opened_node(const char *link, char buffer[PATH_MAX])
{
    bool is_descriptor = link && starts_with(link, "/proc/") && strstr(link, "/fd/") && machine_folder();
    const char *inner = is_descriptor && read_link(link, buffer) ? inside_sysroot(buffer) : NULL;
    return inner && starts_with(inner, "/dev/") ? inner : NULL;
}

/* Where `name` is, within the open folder. It costs a system call. */
bool absolute_path(int folder_fd, const char *name, char path[PATH_MAX])
{
    if (!path_of(folder_fd, path)) {
        return false;
    }
    size_t length = strlen(path);
    return (size_t)snprintf(path + length, PATH_MAX - length, "/%s", name) < PATH_MAX - length;
}

static bool may_name_a_simulated_folder(const char *name)
{
    for (size_t i = 0; i < COUNT(simulated_folders); i++) {
        if (is_within(name, strrchr(simulated_folders[i], '/') + 1)) {
            return true;
        }
    }
    return starts_with(name, DRM_NODE_LINK);
}

/* As `redirect`, for programs that walk down a path one name at a time, as udev's library does. */
const char *redirect_at(int folder_fd, const char *path, char buffer[PATH_MAX])
{
    if (!path || path[0] == '/' || folder_fd == AT_FDCWD) {
        return redirect(path, buffer);
    }
    char whole[PATH_MAX];
    bool is_known = may_name_a_simulated_folder(path) && absolute_path(folder_fd, path, whole);
    return is_known && redirect(whole, buffer) == buffer ? buffer : path;
}

bool is_in_simulated_sysfs(int fd)
{
    char path[PATH_MAX];
    const char *inner = machine_folder() && path_of(fd, path) ? inside_sysroot(path) : NULL;
    return inner && starts_with(inner, "/sys/");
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
