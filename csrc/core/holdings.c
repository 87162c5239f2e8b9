#include "holdings.h"

#include "tally.h"

/* Bounds a search, whatever a damaged ledger says. */
enum { MAX_REACH = 1024 };

static size_t place(uint64_t key, size_t step)
{
    return ((key * UINT64_C(0x9e3779b97f4a7c15) >> 40) + step) % VGPU_MAX_HOLDINGS;
}

static size_t reach_of(const struct vgpu_column *column)
{
    return min_u64(__atomic_load_n(&column->totals.holding_reach, __ATOMIC_SEQ_CST), MAX_REACH);
}

/* The holding's tally if it is for this key, else 0. A holding that is being written has no pages yet. */
static uint64_t tally_for(const struct vgpu_holding *holding, uint64_t key)
{
    uint64_t tally = __atomic_load_n(&holding->tally, __ATOMIC_SEQ_CST);
    return tally & VGPU_TALLY_PAGES && __atomic_load_n(&holding->key, __ATOMIC_SEQ_CST) == key ? tally : 0;
}

static bool is_import(uint64_t tally)
{
    return tally >> VGPU_COUNTER_BITS && tally & VGPU_TALLY_PAGES && !(tally & VGPU_TALLY_OF_MAKER);
}

static bool replace(struct vgpu_column *column, struct vgpu_holding *holding, uint64_t tally, uint64_t replacement)
{
    if (!__atomic_compare_exchange_n(&holding->tally, &tally, replacement, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        return false;
    if (is_import(tally))
        __atomic_fetch_sub(&column->totals.import_count, 1, __ATOMIC_SEQ_CST);
    return true;
}

/* The key and size stay until the place is needed: a descriptor of the buffer may be on its way to an importer. */
static void disown(struct vgpu_column *column, struct vgpu_holding *holding, uint64_t tally)
{
    replace(column, holding, tally, tally & VGPU_TALLY_PAGES);
}

uint64_t vgpu_holdings_find(const struct vgpu_tenant *tenant, const struct vgpu_column *column, uint64_t key,
                            bool *is_held)
{
    uint64_t bytes = 0;
    *is_held = false;
    for (size_t step = 0, reach = reach_of(column); step < reach && !*is_held; step++) {
        uint64_t tally = tally_for(&vgpu_holdings_of(tenant, column)->list[place(key, step)], key);
        bytes = tally ? vgpu_tally_bytes(tally) : bytes;
        *is_held = vgpu_tally_counts(column, tally);
    }
    return bytes;
}

static void extend_reach(struct vgpu_column *column, uint32_t reach)
{
    uint32_t old = 0;
    while (old < reach && !__atomic_compare_exchange_n(&column->totals.holding_reach, &old, reach, false,
                                                       __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        continue;
}

int vgpu_holdings_add(struct vgpu_tenant *tenant, struct vgpu_column *column, uint64_t key, uint64_t bytes,
                      bool is_maker)
{
    struct vgpu_holdings *holdings = vgpu_holdings_of(tenant, column);
    if (!reach_of(column)) {
        int fd = vgpu_ledger_descriptor(tenant);
        uint64_t offset = vgpu_holdings_offset((size_t)(holdings - tenant->holdings));
        int result = fd < 0 ? fd : vgpu_file_back(fd, offset, sizeof *holdings);
        if (result < 0)
            return result;
    }
    const uint64_t owner = vgpu_tally_of_tenant(tenant), pages = min_u64(bytes / PAGE_BYTES, VGPU_TALLY_PAGES);
    for (uint32_t step = 0; step < MAX_REACH; step++) {
        struct vgpu_holding *holding = &holdings->list[place(key, step)];
        uint64_t tally = __atomic_load_n(&holding->tally, __ATOMIC_SEQ_CST);
        if (vgpu_tally_counts(column, tally) || !replace(column, holding, tally, owner))
            continue;
        extend_reach(column, step + 1);
        /* Counted first and uncounted last, so that a kill can only leave the count too high. */
        __atomic_fetch_add(&column->totals.import_count, !is_maker, __ATOMIC_SEQ_CST);
        __atomic_store_n(&holding->key, key, __ATOMIC_SEQ_CST);
        __atomic_store_n(&holding->tally, owner | (is_maker ? VGPU_TALLY_OF_MAKER : 0) | pages, __ATOMIC_SEQ_CST);
        return 0;
    }
    return VGPU_ERROR_BUSY;
}

void vgpu_holdings_remove(const struct vgpu_tenant *tenant, struct vgpu_column *column, uint64_t key)
{
    for (size_t step = 0, reach = reach_of(column); step < reach; step++) {
        struct vgpu_holding *holding = &vgpu_holdings_of(tenant, column)->list[place(key, step)];
        uint64_t tally = tally_for(holding, key);
        if (vgpu_tally_is_of(tally, vgpu_tally_of_tenant(tenant))) {
            disown(column, holding, tally);
            return;
        }
    }
}

void vgpu_holdings_sweep(const struct vgpu_tenant *tenant, struct vgpu_column *column)
{
    struct vgpu_holding *list = vgpu_holdings_of(tenant, column)->list;
    for (size_t i = 0, count = reach_of(column) ? VGPU_MAX_HOLDINGS : 0; i < count; i++) {
        uint64_t tally = __atomic_load_n(&list[i].tally, __ATOMIC_SEQ_CST);
        if (tally >> VGPU_COUNTER_BITS && !vgpu_tally_counts(column, tally))
            disown(column, &list[i], tally);
    }
}

/* Whether the buffer's maker pays for it, or it has been added for another holding, which `added` then marks. */
static bool is_covered(const struct vgpu_column *column, const struct vgpu_holdings *holdings, uint64_t key,
                       const uint64_t *added)
{
    for (size_t step = 0, reach = reach_of(column); step < reach; step++) {
        size_t i = place(key, step);
        uint64_t tally = tally_for(&holdings->list[i], key);
        if (tally && (added[i / 64] >> i % 64 & 1 || (tally & VGPU_TALLY_OF_MAKER && vgpu_tally_counts(column, tally))))
            return true;
    }
    return false;
}

uint64_t vgpu_holdings_unpaid_bytes(const struct vgpu_column *column, const struct vgpu_holdings *holdings,
                                    uint64_t *by_slot)
{
    uint64_t added[VGPU_MAX_HOLDINGS / 64] = {0}, sum = 0;
    for (size_t i = 0, count = reach_of(column) ? VGPU_MAX_HOLDINGS : 0; i < count; i++) {
        uint64_t tally = __atomic_load_n(&holdings->list[i].tally, __ATOMIC_SEQ_CST);
        if (!is_import(tally) || !vgpu_tally_counts(column, tally) ||
            is_covered(column, holdings, __atomic_load_n(&holdings->list[i].key, __ATOMIC_SEQ_CST), added))
            continue;
        added[i / 64] |= UINT64_C(1) << i % 64;
        sum += vgpu_tally_bytes(tally);
        if (by_slot)
            by_slot[vgpu_tally_slot(tally)] += vgpu_tally_bytes(tally);
    }
    return sum;
}
