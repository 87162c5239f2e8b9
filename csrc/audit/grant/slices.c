#include "slices.h"

#include "bare.h"
#include "grant.h"
#include "login.h"

STARTUP_STATE struct slices slices;

/* Paths are copied, as programs overwrite their environment to set a title, and made absolute, as they change folder.
 */
static STARTUP_STATE struct vgpu_text paths;
/* The short buffer lies in a page that is written already. Touching the long one costs a page fault. */
static STARTUP_STATE char short_path_storage[1024];
static char path_storage[PATH_BYTES * 2];
static char problem_storage[600];

static const char *append_path(const char *start, size_t length, const char *suffix)
{
    const char *path = paths.start + paths.length;
    if (*start != '/') {
        long size = sys_call(NR_GETCWD, (long)path, (long)(paths.capacity - paths.length), 0, 0);
        if (size <= 0)
            return NULL;
        paths.length += (size_t)size - 1;
        vgpu_text_append(&paths, "/", 1);
    }
    vgpu_text_append(&paths, start, length);
    vgpu_text_append(&paths, suffix, vgpu_length(suffix) + 1);
    return paths.overflowed ? NULL : path;
}

static const char *keep_path(const char *start, size_t length, const char *suffix)
{
    const char *path = append_path(start, length, suffix);
    if (path || paths.start == path_storage)
        return path;
    paths = vgpu_text_in(path_storage, sizeof path_storage);
    return append_path(start, length, suffix);
}

static void refuse(const char *what, const char *path, int error, const char *hint)
{
    if (slices.problem)
        return;
    struct vgpu_text text = vgpu_text_in(problem_storage, sizeof problem_storage);
    vgpu_text_format(&text, "cannot use the %s %q: %s (%s)", what, path, vgpu_error_text(error), hint);
    slices.problem = problem_storage;
}

/* Takes over `fd`, which holds the slice. The mapping keeps that lock for as long as the process and its forks live. */
static int add_slice(int fd, uint64_t grant_offset, const char *ledger_path)
{
    struct vgpu_grant_summary summary;
    int result = vgpu_grant_check(fd, grant_offset, &summary);
    const char *file = NULL;
    if (result == 0 && !(file = sys_map_file(fd, grant_offset + sizeof(struct vgpu_grant), MAP_FOR_READ)))
        result = -ERR_NOMEM;
    if (result < 0 || vgpu_file_mapping_keeps_locks(fd))
        sys_close(fd);
    else
        vgpu_file_move_aside(fd);
    if (result == 0)
        slices.list[slices.count++] = (struct slice){(const struct vgpu_grant *)(file + grant_offset), ledger_path,
                                                     summary.gpu_count, summary.ledger_id};
    return result;
}

static bool has_room(void)
{
    if (slices.count == VGPU_MAX_NESTING)
        slices.problem = "slices are nested more than 4 deep (start the command from an outer one)";
    return slices.count < VGPU_MAX_NESTING;
}

static void enter_folder(const char *folder, size_t length)
{
    const char *grant_path = keep_path(folder, length, VGPU_GRANT_NAME);
    const char *ledger_path = keep_path(folder, length, VGPU_LEDGER_NAME);
    if (!grant_path || !ledger_path) {
        refuse("slice", folder, -ERR_NAMETOOLONG, "give LD_AUDIT a short, absolute path");
        return;
    }
    for (size_t i = 0; i < slices.count; i++)
        if (vgpu_equal(slices.list[i].ledger_path, ledger_path))
            return;
    if (!has_room())
        return;
    int result = sys_open(grant_path, OPEN_READ), fd = result;
    if (fd >= 0 && (result = vgpu_file_lock(fd, VGPU_LOCK_SHARED, VGPU_HOLD_LOCK, 1)) < 0)
        sys_close(fd);
    if (result >= 0)
        result = add_slice(fd, 0, ledger_path);
    if (result < 0)
        refuse("grant", grant_path, result, "has the slice ended? Start the command again with vgpu-run");
}

static void enter_bare_environment(void)
{
    static const char hint[] = "set " LEDGER_VARIABLE " to a new file in a writable folder";
    if (!has_room())
        return;
    char default_path[64];
    const char *chosen = settings_get(&slices.at_start, LEDGER_VARIABLE);
    bool is_default = !chosen || !*chosen;
    if (is_default)
        chosen = bare_default_path(default_path, sizeof default_path);
    const char *path = keep_path(chosen, vgpu_length(chosen), "");
    int result = path ? bare_hold_ledger(path, is_default, &slices.at_start) : -ERR_NAMETOOLONG;
    if (result >= 0)
        result = add_slice(result, offsetof(struct vgpu_ledger, grant), path);
    if (result < 0)
        refuse("ledger", chosen, result, hint);
}

/* Enters the slice of each link in LD_AUDIT, and returns how many entries are links or the login's shim. */
static uint32_t enter_folders(const char *entry)
{
    const size_t name_length = sizeof VGPU_LINK_NAME - 1;
    uint32_t count = 0;
    while (entry && *entry) {
        size_t length = 0;
        while (entry[length] && entry[length] != ':')
            length++;
        if (length > name_length && vgpu_after(entry + length - name_length - 1, "/" VGPU_LINK_NAME)) {
            enter_folder(entry, length - name_length);
            count++;
        } else if (length == sizeof LOGIN_SHIM - 1 && vgpu_after(entry, LOGIN_SHIM)) {
            slices.is_login = true;
            count++;
        }
        entry += length + (entry[length] == ':');
    }
    return count;
}

void slices_enter(char *const *environment, uint32_t shim_instance_count)
{
    slices.at_start.at_start = environment;
    paths = vgpu_text_in(short_path_storage, sizeof short_path_storage);
    settings_apply_log_level(&slices.at_start);
    /* An instance that no link accounts for is the installed shim, named directly. */
    if (enter_folders(settings_get(&slices.at_start, "LD_AUDIT")) < shim_instance_count)
        enter_bare_environment();
    slices.is_login &= !slices.count && !slices.problem;
}

void slices_enter_late(const char *folder)
{
    paths = vgpu_text_in(short_path_storage, sizeof short_path_storage);
    slices.problem = NULL;
    enter_folder(folder, vgpu_length(folder));
}
