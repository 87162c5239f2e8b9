/* Getting into a ledger: the file, a slot, a column. */
#include "holdings.h"
#include "ledger.h"
#include "ledger_read.h"

int vgpu_ledger_create(int fd, uint64_t id)
{
    struct vgpu_ledger_head head = {
        .magic = VGPU_LEDGER_MAGIC, .version = VGPU_LEDGER_VERSION, .id = id, .created_at_ns = sys_now_ns()};
    return vgpu_file_write(fd, &head, sizeof head, 0);
}

static bool is_the_ledger(const struct vgpu_tenant *tenant, int fd)
{
    struct sys_stat status;
    return sys_fstat(fd, &status) == 0 && status.device == tenant->device && status.inode == tenant->inode;
}

/* A new open file. The locks of another file at the same path would make live processes look dead. */
static int reopen(const struct vgpu_tenant *tenant)
{
    int fd = sys_open(tenant->path, OPEN_READ_WRITE);
    if (fd < 0 || is_the_ledger(tenant, fd))
        return fd;
    sys_close(fd);
    return VGPU_ERROR_REPLACED;
}

int vgpu_ledger_descriptor(struct vgpu_tenant *tenant)
{
    int fd = __atomic_load_n(&tenant->fd, __ATOMIC_RELAXED);
    if (is_the_ledger(tenant, fd))
        return fd;
    /* The host closed ours, and its number may be the host's by now. */
    if ((fd = reopen(tenant)) >= 0)
        __atomic_store_n(&tenant->fd, fd = vgpu_file_move_aside(fd), __ATOMIC_RELAXED);
    return fd;
}

static void *map_part(int fd, uint64_t offset, size_t bytes)
{
    void *part = sys_map_file_from(fd, offset, bytes, MAP_FOR_READ_WRITE);
    if (part)
        sys_advise(part, bytes, ADVISE_DONT_FORK);
    return part;
}

int vgpu_ledger_open(struct vgpu_tenant *tenant, const char *path, uint64_t id)
{
    int fd = sys_open(path, OPEN_READ_WRITE);
    if (fd < 0)
        return fd;
    struct vgpu_ledger_head head;
    struct vgpu_ledger *ledger = NULL;
    struct vgpu_holdings *holdings = NULL;
    int result = vgpu_ledger_read_head(fd, &head);
    if (result == 0 && head.id != id)
        result = VGPU_ERROR_REPLACED;
    if (result == 0 && !(ledger = map_part(fd, 0, sizeof *ledger)))
        result = -ERR_NOMEM;
    if (result == 0 && !(holdings = map_part(fd, vgpu_holdings_offset(0), VGPU_MAX_GPUS * sizeof *holdings))) {
        sys_unmap(ledger, sizeof *ledger);
        result = -ERR_NOMEM;
    }
    if (result < 0) {
        sys_close(fd);
        return result;
    }
    struct sys_stat status;
    sys_fstat(fd, &status);
    *tenant = (struct vgpu_tenant){.ledger = ledger,
                                   .holdings = holdings,
                                   .path = path,
                                   .fd = vgpu_file_move_aside(fd),
                                   .device = status.device,
                                   .inode = status.inode};
    return 0;
}

/* Leaves the lock of a free slot to a mapping that fork does not copy. The lock then ends exactly when the address
 * space does, as the driver's memory does, whatever the host does to its descriptors. */
static int lock_slot_by_mapping(const struct vgpu_tenant *tenant)
{
    int fd = reopen(tenant);
    if (fd < 0)
        return fd;
    void *anchor = sys_map_file(fd, PAGE_BYTES, MAP_FOR_READ);
    int result = anchor ? sys_advise(anchor, PAGE_BYTES, ADVISE_DONT_FORK) : -ERR_NOMEM;
    int slot = 0;
    if (result == 0)
        while ((result = vgpu_file_lock(fd, VGPU_LOCK_EXCLUSIVE, VGPU_FIRST_SLOT_LOCK + (uint64_t)slot, 1)) ==
                   VGPU_ERROR_BUSY &&
               slot + 1 < VGPU_MAX_SLOTS)
            slot++;
    sys_close(fd);
    return result < 0 ? result : slot;
}

static int lock_slot_for_process(const struct vgpu_ledger *ledger, int fd)
{
    for (uint32_t slot = 0; slot < VGPU_MAX_SLOTS; slot++) {
        uint64_t byte = VGPU_FIRST_SLOT_LOCK + (uint64_t)slot;
        int result = vgpu_file_lock_for_process(fd, VGPU_LOCK_EXCLUSIVE, byte);
        if (result == VGPU_ERROR_BUSY)
            continue;
        if (result < 0)
            return result;
        if (slot >= __atomic_load_n(&ledger->head.slot_count, __ATOMIC_SEQ_CST) ||
            !vgpu_slot_outlives_lock(&ledger->slots[slot]))
            return (int)slot;
        vgpu_file_lock_for_process(fd, VGPU_LOCK_NONE, byte);
    }
    return VGPU_ERROR_BUSY;
}

/* Fails if processes are still using an earlier file of this name: a second ledger would double their budget. Each
 * keeps a shared lock on the folder, on a byte made of the file's name and inode. */
static int check_sole_ledger(const struct vgpu_tenant *tenant)
{
    const char *path = tenant->path;
    const char *name = path + vgpu_length(path);
    while (name > path && name[-1] != '/')
        name--;
    char folder[PATH_BYTES];
    struct vgpu_text text = vgpu_text_in(folder, sizeof folder);
    vgpu_text_append(&text, path, (size_t)(name - path));
    int fd = sys_open(folder, OPEN_READ);
    if (fd < 0)
        return 0;
    /* A file that is mounted there cannot be replaced, and another container may have its own at the same place. */
    struct sys_stat status;
    if (sys_fstat(fd, &status) < 0 || status.device != tenant->device) {
        sys_close(fd);
        return 0;
    }

    const uint64_t span = UINT64_C(1) << 24, first = ((vgpu_hash(name) ^ tenant->scope) >> 26) * span;
    const uint64_t mine = first + 1 + tenant->inode % (span - 2);
    if (vgpu_file_is_locked(fd, first, mine - first) == 1 ||
        vgpu_file_is_locked(fd, mine + 1, first + span - mine - 1) == 1) {
        sys_close(fd);
        return VGPU_ERROR_REPLACED;
    }
    vgpu_file_lock(vgpu_file_move_aside(fd), VGPU_LOCK_SHARED, mine, 1);
    return 0;
}

static void describe_owner(struct vgpu_slot *slot, const void *mapping)
{
    struct vgpu_slot owner = {
        .generation = slot->generation % UINT16_MAX + 1,
        .pid = sys_pid(),
        .pid_namespace_inode = vgpu_namespace_inode("/proc/self/ns/pid"),
        .joined_at_ns = sys_now_ns(),
        .uid = (uint32_t)sys_call(NR_GETEUID, 0, 0, 0, 0),
        .mapping_address = (uintptr_t)mapping,
    };
    sys_call(NR_PRCTL, 16 /* PR_GET_NAME */, (long)owner.name, 0, 0);
    *slot = owner;
}

int vgpu_ledger_join(struct vgpu_tenant *tenant)
{
    int fd = vgpu_ledger_descriptor(tenant);
    int result = fd < 0 ? fd : check_sole_ledger(tenant);
    if (result < 0)
        return result;
    struct vgpu_ledger *ledger = tenant->ledger;
    bool by_mapping = vgpu_file_mapping_keeps_locks(fd);
    int locked = by_mapping ? lock_slot_by_mapping(tenant) : lock_slot_for_process(ledger, fd);
    if (locked < 0)
        return locked == VGPU_ERROR_BUSY ? VGPU_ERROR_NO_SLOT : locked;

    uint32_t slot = (uint32_t)locked;
    result = vgpu_file_back(fd, offsetof(struct vgpu_ledger, slots), (slot + 1) * sizeof(struct vgpu_slot));
    if (result < 0)
        return result;
    /* The last owner's charges would count again now that the slot is locked. */
    for (size_t i = 0; i < VGPU_MAX_GPUS && __atomic_load_n(&ledger->head.gpu_ids[i], __ATOMIC_ACQUIRE); i++)
        for (size_t kind = 0; kind < VGPU_COUNTER_KINDS; kind++)
            __atomic_store_n(&ledger->columns[i].counters[kind][slot], 0, __ATOMIC_SEQ_CST);
    describe_owner(&ledger->slots[slot], by_mapping ? NULL : ledger);

    uint32_t count = 0;
    while (count <= slot && !__atomic_compare_exchange_n(&ledger->head.slot_count, &count, slot + 1, false,
                                                         __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        continue;
    tenant->slot = slot;
    tenant->tag = (uint64_t)ledger->slots[slot].generation << VGPU_COUNTER_BITS;
    return 0;
}

struct vgpu_column *vgpu_ledger_find(const struct vgpu_tenant *tenant, uint32_t gpu_id)
{
    for (size_t i = 0; i < VGPU_MAX_GPUS; i++)
        if (__atomic_load_n(&tenant->ledger->head.gpu_ids[i], __ATOMIC_ACQUIRE) == gpu_id)
            return &tenant->ledger->columns[i];
    return NULL;
}

/* A process would get SIGBUS from holdings that the file lacks. */
static bool has_holdings_it_announces(struct vgpu_tenant *tenant, size_t index)
{
    struct sys_stat status;
    return !__atomic_load_n(&tenant->ledger->columns[index].totals.holding_reach, __ATOMIC_SEQ_CST) ||
           (sys_fstat(vgpu_ledger_descriptor(tenant), &status) == 0 &&
            status.size_bytes >= vgpu_holdings_offset(index + 1));
}

int vgpu_ledger_claim(struct vgpu_tenant *tenant, uint32_t gpu_id, struct vgpu_column **column)
{
    struct vgpu_ledger *ledger = tenant->ledger;
    for (size_t i = 0; i < VGPU_MAX_GPUS; i++) {
        uint32_t found = __atomic_load_n(&ledger->head.gpu_ids[i], __ATOMIC_ACQUIRE);
        if (!found) {
            int fd = vgpu_ledger_descriptor(tenant);
            int result = fd < 0 ? fd : vgpu_file_back(fd, vgpu_column_offset(i), sizeof **column);
            if (result < 0)
                return result;
            if (__atomic_compare_exchange_n(&ledger->head.gpu_ids[i], &found, gpu_id, false, __ATOMIC_SEQ_CST,
                                            __ATOMIC_SEQ_CST))
                found = gpu_id;
        }
        if (found != gpu_id)
            continue;
        *column = &ledger->columns[i];
        if (!has_holdings_it_announces(tenant, i))
            return VGPU_ERROR_DAMAGED;
        for (size_t kind = 0; kind < VGPU_COUNTER_KINDS; kind++)
            __atomic_store_n(&(*column)->counters[kind][tenant->slot], tenant->tag, __ATOMIC_SEQ_CST);
        return 0;
    }
    return VGPU_ERROR_NO_COLUMN;
}
