/* Which processes of a slice keep which shared buffers, so that a buffer stays charged after its maker has let go.
 *
 * The maker pays for a buffer in its own counter, and each process that keeps the buffer lists a holding. A buffer that
 * has holdings but none of its maker's is unpaid, and is added to the slice's use, once. So no charge is ever handed
 * over, and any process may die at any instruction.
 */
#ifndef VGPU_HOLDINGS_H
#define VGPU_HOLDINGS_H

#include "ledger.h"

static inline uint64_t vgpu_holdings_offset(size_t column_index)
{
    /* The gap keeps the kernel from merging their mapping with the ledger's, which others know by its size. */
    return sizeof(struct vgpu_ledger) + PAGE_BYTES + column_index * sizeof(struct vgpu_holdings);
}

static inline bool vgpu_column_has_imports(const struct vgpu_column *column)
{
    return __atomic_load_n(&column->totals.import_count, __ATOMIC_SEQ_CST);
}

static inline struct vgpu_holdings *vgpu_holdings_of(const struct vgpu_tenant *tenant, const struct vgpu_column *column)
{
    return &tenant->holdings[column - tenant->ledger->columns];
}

/* The size of a buffer that the slice made, or 0. `*is_held` tells whether any process still lists it. */
uint64_t vgpu_holdings_find(const struct vgpu_tenant *tenant, const struct vgpu_column *column, uint64_t key,
                            bool *is_held);

/* Returns 0, a negative errno, or VGPU_ERROR_BUSY if the table has no room. */
int vgpu_holdings_add(struct vgpu_tenant *tenant, struct vgpu_column *column, uint64_t key, uint64_t bytes,
                      bool is_maker);

/* A maker does this before it lowers its counter, and a reader sums the counters first: so none misses the buffer. */
void vgpu_holdings_remove(const struct vgpu_tenant *tenant, struct vgpu_column *column, uint64_t key);

/* Removes the holdings of processes that have been reaped. */
void vgpu_holdings_sweep(const struct vgpu_tenant *tenant, struct vgpu_column *column);

/* The size of all unpaid buffers. With `by_slot`, each is also added there, for one of its holders. */
uint64_t vgpu_holdings_unpaid_bytes(const struct vgpu_column *column, const struct vgpu_holdings *holdings,
                                    uint64_t *by_slot);

#endif
