#include "holders.h"

#include "size.h"

#define KFD_PROCESSES "/sys/class/kfd/kfd/proc"

enum { HOLDERS_NAMED = 3 };

struct holder {
    uint64_t pid, bytes;
};

struct folder_entry {
    uint64_t inode, offset;
    uint16_t length;
    uint8_t type;
    char name[];
};

/* Closes the descriptor. */
static void read_text(int fd, char *content, size_t capacity)
{
    long length = fd < 0 ? 0 : sys_call(NR_READ, fd, (long)content, (long)capacity - 1, 0);
    content[length < 0 ? 0 : length] = '\0';
    if (fd >= 0)
        sys_close(fd);
}

static uint64_t held_bytes(const struct library *library, const struct gpu *gpu, uint64_t pid)
{
    char path[96], content[32] = "";
    struct vgpu_text text = vgpu_text_in(path, sizeof path);
    vgpu_text_format(&text, KFD_PROCESSES "/%lu/vram_%lu", pid, (uint64_t)gpu->node.gpu_id);
    read_text(library_open(library, path, OPEN_READ), content, sizeof content);
    const char *cursor = content;
    uint64_t bytes;
    vgpu_take_number(&cursor, 10, &bytes);
    return bytes;
}

/* KFD lists the host's PIDs to everyone, and in a container they name other processes. This one has KFD open. */
static bool sees_host_pids(const struct library *library)
{
    char path[64];
    struct vgpu_text text = vgpu_text_in(path, sizeof path);
    vgpu_text_format(&text, KFD_PROCESSES "/%lu", (uint64_t)sys_pid());
    int fd = library_open(library, path, OPEN_PATH_ONLY);
    if (fd >= 0)
        sys_close(fd);
    return fd >= 0;
}

static bool is_in_own_slice(uint64_t pid)
{
    const struct vgpu_ledger *ledger = process.tenants[0].ledger;
    const struct vgpu_slot *own = &ledger->slots[process.tenants[0].slot];
    const struct vgpu_slot *end = ledger->slots + min_u64(ledger->head.slot_count, VGPU_MAX_SLOTS);
    for (const struct vgpu_slot *slot = ledger->slots; slot < end; slot++)
        if (slot->pid == pid && slot->pid_namespace_inode == own->pid_namespace_inode)
            return true;
    return false;
}

static void keep_if_large(struct holder *largest, struct holder holder)
{
    for (struct holder *place = largest; place < largest + HOLDERS_NAMED; place++)
        if (holder.bytes > place->bytes) {
            struct holder displaced = *place;
            *place = holder;
            holder = displaced;
        }
}

static void find_largest(const struct library *library, const struct gpu *gpu, bool knows_pids, struct holder *largest)
{
    int fd = library_open(library, KFD_PROCESSES, OPEN_READ);
    if (fd < 0)
        return;
    _Alignas(struct folder_entry) char entries[512] = "";
    for (long length; (length = sys_call(NR_GETDENTS64, fd, (long)entries, sizeof entries, 0)) > 0;)
        for (long offset = 0; offset < length;) {
            const struct folder_entry *entry = (const struct folder_entry *)(entries + offset);
            const char *cursor = entry->name;
            uint64_t pid;
            if (vgpu_take_number(&cursor, 10, &pid) && !(knows_pids && is_in_own_slice(pid)))
                keep_if_large(largest, (struct holder){pid, held_bytes(library, gpu, pid)});
            offset += entry->length;
        }
    sys_close(fd);
}

/* A process chooses its own name. */
static void describe_process(uint64_t pid, struct vgpu_text *text)
{
    char path[48], name[32] = "";
    struct vgpu_text path_text = vgpu_text_in(path, sizeof path);
    struct sys_stat status = {0};
    vgpu_text_format(&path_text, "/proc/%lu", pid);
    if (sys_call(NR_STAT, (long)path, (long)&status, 0, 0) < 0)
        return;
    vgpu_text_format(&path_text, "/comm");
    read_text(sys_open(path, OPEN_READ), name, sizeof name);
    name[subtract_or_zero(vgpu_length(name), 1)] = '\0'; /* the kernel's newline */
    vgpu_text_format(text, " (%q, uid %lu)", name, (uint64_t)status.uid);
}

void holders_describe(const struct library *library, const struct gpu *gpu, struct vgpu_text *text)
{
    struct holder largest[HOLDERS_NAMED] = {0};
    bool knows_pids = sees_host_pids(library);
    find_largest(library, gpu, knows_pids, largest);
    for (const struct holder *holder = largest; holder < largest + HOLDERS_NAMED && holder->bytes; holder++) {
        vgpu_text_format(text, "%s %sPID %lu", holder == largest ? ";" : ",", knows_pids ? "" : "host ", holder->pid);
        if (knows_pids)
            describe_process(holder->pid, text);
        vgpu_text_format(text, " holds %s", vgpu_size_text(holder->bytes).text);
    }
}
