/* Counting in a ledger. */
#include "ledger.h"
#include "holdings.h"
#include "ledger_read.h"
#include "tally.h"

enum { RESERVE_ATTEMPTS = 64, CROWD_SLOTS = 32 };
#define CROWD_REAP_INTERVAL_NS (100 * MILLISECOND_NS)

static size_t slots_in_use(const struct vgpu_tenant *tenant)
{
    return min_u64(__atomic_load_n(&tenant->ledger->head.slot_count, __ATOMIC_SEQ_CST), VGPU_MAX_SLOTS);
}

uint64_t vgpu_ledger_sum(const struct vgpu_tenant *tenant, const struct vgpu_column *column, enum vgpu_counter kind)
{
    const uint64_t *counters = column->counters[kind];
    uint64_t sum = 0;
    /* A cache line at a time; the counters beyond the last slot are zero. */
    for (size_t first = 0, count = slots_in_use(tenant); first < count; first += 8) {
#pragma GCC unroll 8
        for (size_t i = 0; i < 8; i++)
            sum += __atomic_load_n(&counters[first + i], __ATOMIC_SEQ_CST);
    }
    sum &= VGPU_COUNTER_BYTES;
    if (kind == VGPU_USED && vgpu_column_has_imports(column))
        sum += vgpu_holdings_unpaid_bytes(column, vgpu_holdings_of(tenant, column), NULL);
    return sum;
}

bool vgpu_ledger_change(const struct vgpu_tenant *tenant, struct vgpu_column *column, enum vgpu_counter kind,
                        int64_t delta_bytes)
{
    uint64_t *counter = &column->counters[kind][tenant->slot];
    /* Neighbours share the cache line: fetch it once, for writing, not first for the load and again for the exchange.
     */
    __asm__("prefetchw %0" : : "m"(*counter));
    uint64_t old = __atomic_load_n(counter, __ATOMIC_RELAXED), changed;
    do {
        changed = old + (uint64_t)delta_bytes;
        if ((old & ~VGPU_COUNTER_BYTES) != tenant->tag || (changed & ~VGPU_COUNTER_BYTES) != tenant->tag)
            return false;
    } while (!__atomic_compare_exchange_n(counter, &old, changed, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
    return true;
}

/* Racers that undo in step would do so for ever, so each waits for a different time. */
static void back_off(unsigned attempt)
{
    if (attempt >= 8)
        sys_call(NR_SCHED_YIELD, 0, 0, 0, 0);
    for (uint64_t spins = __builtin_ia32_rdtsc() * UINT64_C(0x9e3779b97f4a7c15) >> 58; spins; spins--)
        __builtin_ia32_pause();
}

/* Add, then sum: of two racers at least one sees the other's claim, so the ceiling is never passed. Both may see it
 * and undo; then they try again, and the last to undo finds the room. The first sum keeps a hopeless claim from ever
 * showing, and is skipped where the claim would have fitted even at the peak. */
uint64_t vgpu_ledger_reserve(const struct vgpu_tenant *tenant, struct vgpu_column *column, enum vgpu_counter kind,
                             uint64_t bytes, uint64_t ceiling_bytes)
{
    /* Half of the range, so that claims about to be undone have room before a sum wraps. */
    ceiling_bytes = min_u64(ceiling_bytes, VGPU_COUNTER_BYTES / 2);
    uint64_t peak_bytes = __atomic_load_n(&column->totals.peak_bytes, __ATOMIC_RELAXED);
    bool has_ample_room = kind == VGPU_USED && bytes <= subtract_or_zero(ceiling_bytes, peak_bytes);
    for (unsigned attempt = 0; attempt < RESERVE_ATTEMPTS; attempt++, has_ample_room = false) {
        if (!has_ample_room && bytes > subtract_or_zero(ceiling_bytes, vgpu_ledger_sum(tenant, column, kind)))
            return 0;
        if (!vgpu_ledger_change(tenant, column, kind, (int64_t)bytes))
            return 0;
        uint64_t sum = vgpu_ledger_sum(tenant, column, kind);
        if (sum <= ceiling_bytes)
            return sum;
        vgpu_ledger_change(tenant, column, kind, -(int64_t)bytes);
        back_off(attempt);
    }
    return 0;
}

/* The counters are read before the lock is tested, so a free lock proves that whoever wrote them is dead. A process
 * that takes the slot meanwhile has another generation, and the exchange leaves its counters alone. */
void vgpu_ledger_reap(struct vgpu_tenant *tenant, struct vgpu_column *column)
{
    int fd = -1;
    /* An importer may keep memory with nothing in its counters. */
    const bool has_imports = vgpu_column_has_imports(column);
    const uint64_t telling_bits = has_imports ? UINT64_MAX : VGPU_COUNTER_BYTES;
    for (size_t slot = 0, count = slots_in_use(tenant); slot < count; slot++) {
        if (tenant->tag && slot == tenant->slot)
            continue;
        uint64_t seen[VGPU_COUNTER_KINDS], any = 0;
        for (size_t kind = 0; kind < VGPU_COUNTER_KINDS; kind++)
            any |= seen[kind] = __atomic_load_n(&column->counters[kind][slot], __ATOMIC_SEQ_CST);
        if (!(any & telling_bits))
            continue;
        if (fd < 0 && (fd = vgpu_ledger_descriptor(tenant)) < 0)
            return;
        if (vgpu_file_is_locked(fd, VGPU_FIRST_SLOT_LOCK + slot, 1) != 0 ||
            vgpu_slot_outlives_lock(&tenant->ledger->slots[slot]))
            continue;
        for (size_t kind = 0; kind < VGPU_COUNTER_KINDS; kind++)
            __atomic_compare_exchange_n(&column->counters[kind][slot], &seen[kind], 0, false, __ATOMIC_SEQ_CST,
                                        __ATOMIC_SEQ_CST);
    }
    if (has_imports)
        vgpu_holdings_sweep(tenant, column);
}

static void raise_to(uint64_t *peak, uint64_t value)
{
    uint64_t old = __atomic_load_n(peak, __ATOMIC_RELAXED);
    while (old < value && !__atomic_compare_exchange_n(peak, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
}

/* In a crowd a reap costs milliseconds, so all share one now and then. */
static bool reap_is_due(const struct vgpu_tenant *tenant, struct vgpu_totals *totals)
{
    if (slots_in_use(tenant) <= CROWD_SLOTS)
        return true;
    uint64_t now_ns = sys_now_ns();
    if (now_ns - __atomic_load_n(&totals->reaped_at_ns, __ATOMIC_RELAXED) < CROWD_REAP_INTERVAL_NS)
        return false;
    __atomic_store_n(&totals->reaped_at_ns, now_ns, __ATOMIC_RELAXED);
    return true;
}

void vgpu_ledger_note_use(struct vgpu_tenant *tenant, struct vgpu_column *column, uint64_t used_bytes)
{
    if (used_bytes <= __atomic_load_n(&column->totals.peak_bytes, __ATOMIC_RELAXED))
        return;
    /* Dead processes must not count towards a new peak. */
    if (reap_is_due(tenant, &column->totals)) {
        vgpu_ledger_reap(tenant, column);
        used_bytes = min_u64(used_bytes, vgpu_ledger_sum(tenant, column, VGPU_USED));
    }
    raise_to(&column->totals.peak_bytes, used_bytes);
}

void vgpu_ledger_note_spills(struct vgpu_tenant *tenant, struct vgpu_column *column)
{
    struct vgpu_totals *totals = &column->totals;
    if (reap_is_due(tenant, totals))
        vgpu_ledger_reap(tenant, column);
    raise_to(&totals->peak_spilled_bytes, vgpu_tallies_sum(column, totals->spills, COUNT_OF(totals->spills)));
}

void vgpu_ledger_note_overdraft(struct vgpu_column *column, uint64_t excess_bytes)
{
    raise_to(&column->totals.peak_overdraft_bytes, excess_bytes);
}

void vgpu_ledger_note_refusal(const struct vgpu_tenant *tenant, struct vgpu_column *column, struct vgpu_refusal refusal)
{
    struct vgpu_ledger_head *head = &tenant->ledger->head;
    const struct vgpu_slot *owner = &tenant->ledger->slots[tenant->slot];
    __atomic_fetch_add(&column->totals.refusal_count, 1, __ATOMIC_RELAXED);
    uint64_t sequence = __atomic_fetch_add(&head->refusal_sequence, 1, __ATOMIC_RELAXED);
    struct vgpu_refusal *entry = &head->refusals[sequence % VGPU_RECENT_REFUSALS];
    __atomic_store_n(&entry->at_ns, 0, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->request_bytes, refusal.request_bytes, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->used_bytes, refusal.used_bytes, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->limit_bytes, refusal.limit_bytes, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->gpu_id, refusal.gpu_id, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->pid, owner->pid, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->pid_namespace_inode, owner->pid_namespace_inode, __ATOMIC_RELEASE);
    __atomic_store_n(&entry->at_ns, refusal.at_ns, __ATOMIC_RELEASE);
}
