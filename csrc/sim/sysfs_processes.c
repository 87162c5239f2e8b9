/* KFD's folder for each process, /sys/class/kfd/kfd/proc/PID, written from the books on demand. */
#include "engine.h"

#include <dirent.h>

#define KFD_PROCESSES "%s/sysroot/sys/devices/virtual/kfd/kfd/proc"
#define NAME_BYTES 32
#define GFX_GENERATION(version) ((version) / 10000)
#define DEEPEST_FOLDER 3 /* PID/queues/ID */

static void write_number(int folder_fd, const char *name, u64 value, const char *ending)
{
    char text[SMALL_FILE_BYTES];
    replace_file(folder_fd, name, text,
                 (size_t)snprintf(text, sizeof text, "%llu%s", (unsigned long long)value, ending));
}

static const char *numbered(char name[NAME_BYTES], const char *prefix, u32 number)
{
    (void)snprintf(name, NAME_BYTES, "%s%u", prefix, number);
    return name;
}

/* Other users can write here, so no link is followed. */
static int open_folder(int parent_fd, const char *name)
{
    return kernel_open(parent_fd, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC, 0);
}

static int make_folder(int parent_fd, const char *name)
{
    bool created = mkdirat(parent_fd, name, 0777) == 0;
    int fd = open_folder(parent_fd, name);
    if (fd >= 0 && created) {
        fchmod(fd, 0777);
    }
    return fd;
}

static DIR *listing_of(int fd)
{
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);
    if (!folder && fd >= 0) {
        close(fd);
    }
    return folder;
}

/* NOLINTNEXTLINE(misc-no-recursion): `depth` bounds it */
static void remove_folder(int parent_fd, const char *name, u32 depth)
{
    DIR *folder = depth ? listing_of(open_folder(parent_fd, name)) : NULL;
    if (!folder) {
        return;
    }
    for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder)) {
        if (unlinkat(dirfd(folder), entry->d_name, 0) != 0 && entry->d_name[0] != '.') {
            remove_folder(dirfd(folder), entry->d_name, depth - 1);
        }
    }
    closedir(folder);
    unlinkat(parent_fd, name, AT_REMOVEDIR);
}

static bool contains(const u32 *numbers, u32 count, u32 number)
{
    for (u32 i = 0; i < count; i++) {
        if (numbers[i] == number) {
            return true;
        }
    }
    return false;
}

/* Removes the numbered folders that are not among `kept`. */
static void remove_others(DIR *folder, const u32 *kept, u32 count)
{
    for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder)) {
        if (entry->d_name[0] != '.' && !contains(kept, count, (u32)strtoul(entry->d_name, NULL, 10))) {
            remove_folder(dirfd(folder), entry->d_name, DEEPEST_FOLDER);
        }
    }
}

/* The kernel ends none of a queue's files with a newline, and numbers the types in its own way. */
static void write_queue(const struct machine *machine, int parent_fd, u64 index)
{
    static const u8 kernel_types[] = {
        [QUEUE_PM4] = 0, [QUEUE_AQL] = 0, [QUEUE_SDMA] = 1, [QUEUE_SDMA_XGMI] = 4, [QUEUE_SDMA_BY_ENGINE] = 5};
    struct queue_record record = machine->books->queues[index];
    struct queue_details details = machine->books->queue_details[index];
    char name[NAME_BYTES];
    bool is_valid = record.gpu < machine->gpu_count && record.type < COUNT(kernel_types);
    int fd = is_valid ? make_folder(parent_fd, numbered(name, "", details.id)) : -1;
    if (fd >= 0) {
        write_number(fd, "gpuid", machine->gpus[record.gpu].id, "");
        write_number(fd, "size", details.ring_bytes, "");
        write_number(fd, "type", kernel_types[record.type], "");
        close(fd);
    }
}

static void write_queues(const struct machine *machine, int process_fd, u32 owner)
{
    const struct books *books = machine->books;
    u32 ids[MAX_QUEUES];
    u32 count = 0;
    DIR *folder = listing_of(make_folder(process_fd, "queues"));
    if (!folder) {
        return;
    }
    for (u64 index = 0; index < smaller(LOAD(&books->queue_count), MAX_QUEUE_RECORDS) && count < MAX_QUEUES; index++) {
        if (LOAD(&books->queues[index].owner) == owner && !LOAD(&books->queues[index].destroyed)) {
            write_queue(machine, dirfd(folder), index);
            ids[count++] = books->queue_details[index].id;
        }
    }
    remove_others(folder, ids, count);
    closedir(folder);
}

/* The kernel can count waves only on gfx9, and has no such file elsewhere. Nothing is ever evicted. */
static void write_statistics(const struct machine *machine, int process_fd, u32 gpu, u32 owner)
{
    char name[NAME_BYTES];
    u32 gpu_id = machine->gpus[gpu].id;
    int fd = make_folder(process_fd, numbered(name, "stats_", gpu_id));
    if (fd >= 0) {
        if (GFX_GENERATION(machine->gpus[gpu].gfx_version) == 9) {
            write_number(fd, "cu_occupancy", running_occupied_cus(machine, gpu, owner), "\n");
        }
        write_number(fd, "evicted_ms", 0, "\n");
        close(fd);
    }
}

static void write_process(const struct machine *machine, int parent_fd, u32 owner, u32 pid, bool in_full)
{
    char name[NAME_BYTES];
    u32 slot = OWNER_SLOT(owner);
    int fd = make_folder(parent_fd, numbered(name, "", pid));
    if (fd < 0) {
        return;
    }
    write_number(fd, "pasid", PASID(slot), "\n");
    for (u32 gpu = 0; gpu < machine->gpu_count; gpu++) {
        u64 vram_bytes = LOAD(&machine->books->usage[gpu][slot].kfd_handle_bytes);
        write_number(fd, numbered(name, "vram_", machine->gpus[gpu].id), vram_bytes, "\n");
        if (in_full) {
            write_number(fd, numbered(name, "sdma_", machine->gpus[gpu].id), 0, "\n"); /* copies are not timed */
        }
        if (in_full || machine->has_clock) {
            write_statistics(machine, fd, gpu, owner);
        }
    }
    if (in_full) {
        write_queues(machine, fd, owner);
    }
    close(fd);
}

/* Brings the folder of one process up to date. With `only_pid` 0 it does all, but only the figures that change. */
int sysfs_refresh_processes(const struct machine *machine, u32 only_pid)
{
    char path[PATH_MAX];
    u32 pids[MAX_PROCESSES];
    u32 count = 0;
    DIR *folder = format_path(path, KFD_PROCESSES, machine->folder) ? listing_of(open_folder(AT_FDCWD, path)) : NULL;
    if (!folder) {
        return -ENOENT;
    }
    u64 namespace = pid_namespace();
    for (u32 slot = 0; slot < books_slot_extent(machine->books); slot++) {
        u32 owner = books_slot_owner(machine->books, slot);
        u32 pid = owner ? books_visible_pid(machine, slot, namespace) : 0;
        if (pid && (!only_pid || pid == only_pid)) {
            write_process(machine, dirfd(folder), owner, pid, only_pid != 0);
            pids[count++] = pid;
        }
    }
    if (!only_pid) {
        remove_others(folder, pids, count);
    } else if (count == 0) {
        remove_folder(dirfd(folder), numbered(path, "", only_pid), DEEPEST_FOLDER);
    }
    closedir(folder);
    return 0;
}
