/* The ledger as an outsider reads it. Nothing in the file is trusted, and it is never mapped, so no content and no
 * truncation can hang or crash the reader. A read-only descriptor will do. */
#ifndef VGPU_LEDGER_READ_H
#define VGPU_LEDGER_READ_H

#include "file.h"
#include "region.h"

struct vgpu_use {
    uint64_t application_bytes, runtime_bytes, managed_bytes;
    uint64_t overdraft_bytes; /* the part of runtime_bytes that was granted past the limit */
    uint64_t spilled_bytes;   /* the runtime's, in host memory instead of VRAM; not a part of the others */
};

int vgpu_ledger_read_head(int fd, struct vgpu_ledger_head *head);

/* Fills in the totals and the counters of the first `slot_count` slots. */
int vgpu_ledger_read_column(int fd, uint32_t index, uint32_t slot_count, struct vgpu_column *column);

/* Adds each shared buffer that no live maker pays for to the counter of one holder, in a column that was read.
 * `is_live` has an entry for each slot that was read, and `holdings` is room to work in. */
int vgpu_ledger_add_unpaid(int fd, uint32_t index, uint32_t slot_count, const bool *is_live, struct vgpu_column *column,
                           struct vgpu_holdings *holdings);

/* For a slot whose lock is free. On overlayfs the lock ends when its owner closes all descriptors, though the driver's
 * memory stays. The owner's mapping then tells, to those in its PID namespace who may inspect it. */
bool vgpu_slot_outlives_lock(const struct vgpu_slot *owner);

/* 1 and the owner if the slot's process is alive, 0 if not. */
int vgpu_ledger_read_slot(int fd, uint32_t slot, struct vgpu_slot *owner);

/* What `owner` holds in a column that was read. False if it does not use that GPU. */
bool vgpu_ledger_use(const struct vgpu_column *column, uint32_t slot, const struct vgpu_slot *owner,
                     struct vgpu_use *use);

static inline uint64_t vgpu_column_offset(size_t index)
{
    return offsetof(struct vgpu_ledger, columns) + index * sizeof(struct vgpu_column);
}

#endif
