#include "ledger_read.h"

#include "holdings.h"
#include "tally.h"

int vgpu_ledger_read_head(int fd, struct vgpu_ledger_head *head)
{
    int64_t file_bytes = vgpu_file_read_head(fd, head, sizeof *head, 0, VGPU_LEDGER_MAGIC, VGPU_LEDGER_VERSION);
    if (file_bytes < 0)
        return (int)file_bytes;
    if (head->slot_count > VGPU_MAX_SLOTS)
        return VGPU_ERROR_DAMAGED;
    /* A process would get SIGBUS from a part that the head announces and the file lacks. */
    uint64_t needed_bytes = 0;
    if (head->slot_count)
        needed_bytes = offsetof(struct vgpu_ledger, slots) + head->slot_count * sizeof(struct vgpu_slot);
    for (size_t i = 0; i < VGPU_MAX_GPUS; i++)
        if (head->gpu_ids[i])
            needed_bytes = vgpu_column_offset(i + 1);
    return (uint64_t)file_bytes < needed_bytes ? VGPU_ERROR_DAMAGED : 0;
}

int vgpu_ledger_read_column(int fd, uint32_t index, uint32_t slot_count, struct vgpu_column *column)
{
    if (index >= VGPU_MAX_GPUS || slot_count > VGPU_MAX_SLOTS)
        return -ERR_INVAL;
    uint64_t offset = vgpu_column_offset(index);
    for (size_t kind = 0; kind < VGPU_COUNTER_KINDS; kind++, offset += sizeof column->counters[0]) {
        int result = vgpu_file_read(fd, column->counters[kind], slot_count * sizeof(uint64_t), offset);
        if (result < 0)
            return result;
    }
    return vgpu_file_read(fd, &column->totals, offsetof(struct vgpu_totals, reserved), offset);
}

int vgpu_ledger_add_unpaid(int fd, uint32_t index, uint32_t slot_count, const bool *is_live, struct vgpu_column *column,
                           struct vgpu_holdings *holdings)
{
    int result = vgpu_file_read(fd, holdings->list, sizeof holdings->list, vgpu_holdings_offset(index));
    if (result < 0)
        return result;
    for (uint32_t slot = 0; slot < VGPU_MAX_SLOTS; slot++)
        if (slot >= slot_count || !is_live[slot])
            column->counters[VGPU_USED][slot] = 0;
    vgpu_holdings_unpaid_bytes(column, holdings, column->counters[VGPU_USED]);
    return 0;
}

bool vgpu_slot_outlives_lock(const struct vgpu_slot *owner)
{
    if (!owner->mapping_address || owner->pid_namespace_inode != vgpu_namespace_inode("/proc/self/ns/pid"))
        return false;
    char path[80];
    struct vgpu_text text = vgpu_text_in(path, sizeof path);
    vgpu_text_format(&text, "/proc/%lu/map_files/%lx-%lx", (uint64_t)owner->pid, owner->mapping_address,
                     owner->mapping_address + sizeof(struct vgpu_ledger));
    struct sys_stat status;
    return sys_call(NR_LSTAT, (long)path, (long)&status, 0, 0) == 0;
}

int vgpu_ledger_read_slot(int fd, uint32_t slot, struct vgpu_slot *owner)
{
    if (slot >= VGPU_MAX_SLOTS)
        return -ERR_INVAL;
    int is_locked = vgpu_file_is_locked(fd, VGPU_FIRST_SLOT_LOCK + (uint64_t)slot, 1);
    if (is_locked < 0)
        return is_locked;
    int result = vgpu_file_read(fd, owner, sizeof *owner, offsetof(struct vgpu_ledger, slots) + slot * sizeof *owner);
    if (result < 0)
        return result;
    owner->name[sizeof owner->name - 1] = '\0';
    return owner->generation && (is_locked || vgpu_slot_outlives_lock(owner));
}

bool vgpu_ledger_use(const struct vgpu_column *column, uint32_t slot, const struct vgpu_slot *owner,
                     struct vgpu_use *use)
{
    if (slot >= VGPU_MAX_SLOTS || column->counters[VGPU_USED][slot] >> VGPU_COUNTER_BITS != owner->generation)
        return false;
    /* The parts were read at other moments than the whole, so they are cut to fit it. */
    uint64_t used_bytes = column->counters[VGPU_USED][slot] & VGPU_COUNTER_BYTES;
    use->managed_bytes = min_u64(column->counters[VGPU_MANAGED][slot] & VGPU_COUNTER_BYTES, used_bytes);
    used_bytes -= use->managed_bytes;
    use->runtime_bytes = min_u64(column->counters[VGPU_RUNTIME][slot] & VGPU_COUNTER_BYTES, used_bytes);
    use->application_bytes = used_bytes - use->runtime_bytes;
    use->overdraft_bytes = min_u64(column->counters[VGPU_OVERDRAFT][slot] & VGPU_COUNTER_BYTES, use->runtime_bytes);
    use->spilled_bytes = 0;
    for (size_t i = 0; column->totals.peak_spilled_bytes && i < COUNT_OF(column->totals.spills); i++)
        if (vgpu_tally_is_of(column->totals.spills[i], vgpu_tally_owner(owner->generation, slot)))
            use->spilled_bytes = vgpu_tally_bytes(column->totals.spills[i]);
    return true;
}
