/* The ledger as a process of the slice uses it.
 *
 * Each process owns one slot and changes only its own counters. There is no total and no lock word, so a process that
 * is killed or stopped at any instruction leaves nothing half done, and nobody ever waits for another.
 */
#ifndef VGPU_LEDGER_H
#define VGPU_LEDGER_H

#include "file.h"
#include "region.h"

/* One process's handle. Open, join and claim from one thread; everything else is safe from any. */
struct vgpu_tenant {
    struct vgpu_ledger *ledger;
    struct vgpu_holdings *holdings; /* of each column */
    const char *path;               /* must outlive the handle */
    int fd;                         /* see vgpu_ledger_descriptor */
    uint64_t device, inode;
    uint32_t slot;
    uint64_t tag; /* the slot's generation as it stands in a counter; 0 before joining */
    /* The id that a grant fixes, else 0. It tells apart the ledgers that containers reach through one folder. */
    uint64_t scope;
};

/* Starts an empty ledger in a file that nobody is using. */
int vgpu_ledger_create(int fd, uint64_t id);

int vgpu_ledger_open(struct vgpu_tenant *tenant, const char *path, uint64_t id);

/* The handle's descriptor, opened again if the host has closed it. */
int vgpu_ledger_descriptor(struct vgpu_tenant *tenant);

/* Takes a slot, until the process exits or execs. */
int vgpu_ledger_join(struct vgpu_tenant *tenant);

/* The GPU's column, or NULL if no process has claimed one. */
struct vgpu_column *vgpu_ledger_find(const struct vgpu_tenant *tenant, uint32_t gpu_id);

/* Finds or adds the GPU's column, and readies this process's counters in it. */
int vgpu_ledger_claim(struct vgpu_tenant *tenant, uint32_t gpu_id, struct vgpu_column **column);

/* The sum of VGPU_USED includes the shared buffers that no maker pays for. */
uint64_t vgpu_ledger_sum(const struct vgpu_tenant *tenant, const struct vgpu_column *column, enum vgpu_counter kind);

/* Adds `bytes` if the slice's sum then stays within the ceiling. Returns that sum, or 0 if it does not fit. */
uint64_t vgpu_ledger_reserve(const struct vgpu_tenant *tenant, struct vgpu_column *column, enum vgpu_counter kind,
                             uint64_t bytes, uint64_t ceiling_bytes);

/* Changes this process's counter, with no ceiling. False if the process has lost its slot. */
bool vgpu_ledger_change(const struct vgpu_tenant *tenant, struct vgpu_column *column, enum vgpu_counter kind,
                        int64_t delta_bytes);

/* Returns the charges of dead processes: one system call for each other process that has a charge. */
void vgpu_ledger_reap(struct vgpu_tenant *tenant, struct vgpu_column *column);

/* Records that the slice really holds `used_bytes`, a sum that vgpu_ledger_reserve returned. */
void vgpu_ledger_note_use(struct vgpu_tenant *tenant, struct vgpu_column *column, uint64_t used_bytes);
void vgpu_ledger_note_spills(struct vgpu_tenant *tenant, struct vgpu_column *column);
void vgpu_ledger_note_overdraft(struct vgpu_column *column, uint64_t excess_bytes);
void vgpu_ledger_note_refusal(const struct vgpu_tenant *tenant, struct vgpu_column *column,
                              struct vgpu_refusal refusal);

#endif
