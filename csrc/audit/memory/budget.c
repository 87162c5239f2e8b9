#include "budget.h"

#include "buffers.h"
#include "grant/slices.h"
#include "loans.h"
#include "prefetches.h"
#include "refusals.h"
#include "size.h"
#include "slice_limits.h"
#include "spills.h"
#include "tally.h"

#define BLOCK_BYTES (2 * MIB) /* what the runtime rounds an allocation up to */
/* Scratch for a block of 256 threads on each CU of an MI300X, at 26 KiB a thread. Bounded, as it is pinned RAM. */
#define LARGEST_SPILL_BYTES (2048 * MIB)

/* A slice made by variables alone has nobody to give it a share, so it takes what a default booking would. */
static uint64_t overdraft_share(const struct gpu *gpu, size_t depth)
{
    const struct vgpu_grant *grant = slices.list[depth].grant;
    uint64_t share_bytes = __atomic_load_n(&grant->overdraft_bytes, __ATOMIC_SEQ_CST);
    if (!(grant->flags & VGPU_GRANT_FROM_ENVIRONMENT))
        return share_bytes;
    uint64_t held_bytes = vgpu_held_back_bytes(gpu->total_bytes), bookable_mib = (gpu->total_bytes - held_bytes) / MIB;
    uint64_t limit_mib = min_u64(*gpu->shares[depth].limit_bytes / MIB, bookable_mib);
    return bookable_mib ? min_u64(share_bytes, held_bytes * limit_mib / bookable_mib) : 0;
}

/* What a charge has to fit in. */
enum bound { WITHIN_UNLENT, WITHIN_LOAN, WITHIN_OVERDRAFT };

static inline uint64_t bytes_within(const struct gpu *gpu, size_t depth, enum bound bound, enum owner owner)
{
    if (bound == WITHIN_OVERDRAFT)
        return overdraft_share(gpu, depth);
    return limits_usable(bound == WITHIN_LOAN ? limits_in_force(gpu, depth) : limits_unlent(gpu, depth), owner);
}

static void change(const struct gpu *gpu, size_t depth, enum vgpu_counter kind, int64_t delta_bytes)
{
    vgpu_ledger_change(&process.tenants[depth], gpu->shares[depth].column, kind, delta_bytes);
}

/* Returns the slice's sum with the charge, or 0 if it does not fit. Whoever lowers a limit, lends or takes back a loan
 * stores that and then reads the use; we charge and then read the limit again. So one of the two sees the other. */
static inline uint64_t reserve(const struct gpu *gpu, size_t depth, enum bound bound, const struct charge *charge)
{
    enum vgpu_counter kind = bound == WITHIN_OVERDRAFT ? VGPU_OVERDRAFT : VGPU_USED;
    uint64_t sum = vgpu_ledger_reserve(&process.tenants[depth], gpu->shares[depth].column, kind, charge->bytes,
                                       bytes_within(gpu, depth, bound, charge->owner));
    if (sum <= bytes_within(gpu, depth, bound, charge->owner))
        return sum;
    change(gpu, depth, kind, -(int64_t)charge->bytes);
    return 0;
}

static bool change_save_areas(const struct gpu *gpu, size_t depth, int64_t delta_bytes)
{
    struct vgpu_column *column = gpu->shares[depth].column;
    mutex_lock(&process.tally_lock);
    bool is_changed = vgpu_tallies_change(&process.tenants[depth], column, column->totals.save_areas,
                                          COUNT_OF(column->totals.save_areas), delta_bytes);
    mutex_unlock(&process.tally_lock);
    return is_changed;
}

/* Add, then sum, as for any charge. An area lasts as long as its queue, so it takes no borrowed memory. */
static uint64_t claim_save_area(const struct gpu *gpu, size_t depth, const struct charge *charge)
{
    struct vgpu_column *column = gpu->shares[depth].column;
    uint64_t most_bytes = vgpu_save_area_bytes(limits_guaranteed(gpu, depth)), used_bytes = 0;
    if (charge->bytes > most_bytes)
        return 0;
    vgpu_ledger_reap(&process.tenants[depth], column);
    if (!change_save_areas(gpu, depth, (int64_t)charge->bytes))
        return 0;
    if (vgpu_tallies_sum(column, column->totals.save_areas, COUNT_OF(column->totals.save_areas)) > most_bytes ||
        !(used_bytes = reserve(gpu, depth, WITHIN_UNLENT, charge)))
        change_save_areas(gpu, depth, -(int64_t)charge->bytes);
    return used_bytes;
}

/* The overdraft has a counter of its own, so that it is there also after a limit was lowered far below use. */
static uint64_t overdraw(const struct gpu *gpu, size_t depth, struct charge *charge)
{
    if (!reserve(gpu, depth, WITHIN_OVERDRAFT, charge))
        return 0;
    charge->overdrawn_depths |= (uint8_t)(1U << depth);
    change(gpu, depth, VGPU_USED, (int64_t)charge->bytes);
    return vgpu_ledger_sum(&process.tenants[depth], gpu->shares[depth].column, VGPU_USED);
}

static bool reserve_again(const struct loan_request *request)
{
    struct claim *claim = request->context;
    claim->slice_used_bytes[request->depth] = reserve(request->gpu, request->depth, WITHIN_LOAN, &claim->charge);
    return claim->slice_used_bytes[request->depth];
}

/* For a claim that does not simply fit in the slice's own memory. */
static enum shortage find_room(struct gpu *gpu, size_t depth, struct claim *claim)
{
    struct charge *charge = &claim->charge;
    if (charge->owner == OWNER_SAVE_AREA)
        return (claim->slice_used_bytes[depth] = claim_save_area(gpu, depth, charge)) ? SHORTAGE_NONE
                                                                                      : SHORTAGE_AT_LIMIT;
    const struct loan_request request = {gpu, depth, charge->owner, charge->bytes, reserve_again, claim};
    if (reserve_again(&request))
        return SHORTAGE_NONE;
    prefetches_settle();
    vgpu_ledger_reap(&process.tenants[depth], gpu->shares[depth].column);
    if (!budget_is_vital(charge->owner, charge->bytes))
        return loans_wait(&request);
    /* The runtime's small allocations wait for nobody. */
    if (reserve_again(&request) || (claim->slice_used_bytes[depth] = overdraw(gpu, depth, charge)))
        return SHORTAGE_NONE;
    return SHORTAGE_AT_LIMIT;
}

static enum vgpu_counter counter_of(enum owner owner)
{
    return owner == OWNER_MANAGED ? VGPU_MANAGED : VGPU_RUNTIME;
}

/* The parts go before the whole, so that a reader never finds more of them than there is. */
static void refund_slices(const struct charge *charge, size_t slice_count)
{
    const struct gpu *gpu = &process.gpus[charge->gpu_index];
    for (size_t depth = 0; depth < slice_count; depth++) {
        if (charge->owner != OWNER_APPLICATION)
            change(gpu, depth, counter_of(charge->owner), -(int64_t)charge->bytes);
        change(gpu, depth, VGPU_USED, -(int64_t)charge->bytes);
        if (charge->overdrawn_depths >> depth & 1)
            change(gpu, depth, VGPU_OVERDRAFT, -(int64_t)charge->bytes);
        if (charge->owner == OWNER_SAVE_AREA)
            change_save_areas(gpu, depth, -(int64_t)charge->bytes);
    }
}

void budget_refund(const struct charge *charge)
{
    if (charge->owner == OWNER_PINNED || charge->owner == OWNER_SPILLED)
        spills_forget(charge);
    else
        refund_slices(charge, slices.count);
}

void budget_report_call(struct mark_scope scope)
{
    if (scope.mark && scope.mark->refusal.gpu && !(scope.outer_reasons & MARK_ALLOCATING))
        refusals_report(&scope.mark->refusal);
}

/* When the runtime is refused scratch it asks for less, and aborts if the least does not fit. That is the better way
 * while there is some room, but a slice that is above its limit, or does not get back what it lent, may have none. */
static bool should_spill(const struct gpu *gpu, size_t depth, const struct charge *charge, enum shortage shortage)
{
    if (charge->owner == OWNER_SAVE_AREA || budget_is_vital(charge->owner, charge->bytes))
        return true;
    return charge->owner == OWNER_RUNTIME && charge->bytes <= LARGEST_SPILL_BYTES &&
           (shortage == SHORTAGE_NOT_RETURNED || shortage == SHORTAGE_LENT_WITH_NO_AGENT ||
            vgpu_ledger_sum(&process.tenants[depth], gpu->shares[depth].column, VGPU_USED) >
                limits_in_force(gpu, depth));
}

/* Apart from budget_claim, so that an allocation that fits pays nothing for it. */
__attribute__((noinline, cold)) static bool claim_when_short(struct gpu *gpu, uint32_t depth, struct claim *claim)
{
    enum shortage shortage = find_room(gpu, depth, claim);
    if (!shortage)
        return true;
    refund_slices(&claim->charge, depth);
    claim->should_spill = should_spill(gpu, depth, &claim->charge, shortage);
    if (!claim->should_spill)
        refusals_note(
            (struct refusal){.gpu = gpu, .request_bytes = claim->charge.bytes, .depth = depth, .shortage = shortage});
    return false;
}

bool budget_claim(struct gpu *gpu, enum owner owner, uint64_t bytes, struct claim *claim)
{
    buffers_settle();
    claim->charge =
        (struct charge){.bytes = bytes, .gpu_index = (uint8_t)(gpu - process.gpus), .owner = (uint8_t)owner};
    for (uint32_t depth = 0; depth < slices.count; depth++) {
        bool fits = owner != OWNER_SAVE_AREA &&
                    (claim->slice_used_bytes[depth] = reserve(gpu, depth, WITHIN_UNLENT, &claim->charge));
        if (!fits && !claim_when_short(gpu, depth, claim))
            return false;
        if (owner != OWNER_APPLICATION)
            change(gpu, depth, counter_of(owner), (int64_t)bytes);
    }
    return true;
}

static bool is_within_limit(const struct loan_request *request)
{
    struct vgpu_tenant *tenant = &process.tenants[request->depth];
    struct vgpu_column *column = request->gpu->shares[request->depth].column;
    uint64_t used_bytes = vgpu_ledger_sum(tenant, column, VGPU_USED);
    bool fits = used_bytes <= bytes_within(request->gpu, request->depth, WITHIN_LOAN, request->owner);
    if (fits)
        vgpu_ledger_note_use(tenant, column, used_bytes);
    return fits;
}

enum shortage budget_admit(struct gpu *gpu, uint32_t depth)
{
    vgpu_ledger_reap(&process.tenants[depth], gpu->shares[depth].column);
    return loans_wait(&(struct loan_request){gpu, depth, OWNER_APPLICATION, 0, is_within_limit, NULL});
}

void budget_confirm(const struct claim *claim)
{
    const struct gpu *gpu = &process.gpus[claim->charge.gpu_index];
    for (size_t depth = 0; depth < slices.count; depth++) {
        struct vgpu_tenant *tenant = &process.tenants[depth];
        struct vgpu_column *column = gpu->shares[depth].column;
        vgpu_ledger_note_use(tenant, column, claim->slice_used_bytes[depth]);
        if (!(claim->charge.overdrawn_depths >> depth & 1))
            continue;
        uint64_t excess_bytes = subtract_or_zero(claim->slice_used_bytes[depth], limits_in_force(gpu, depth));
        vgpu_ledger_note_overdraft(column, min_u64(excess_bytes, vgpu_ledger_sum(tenant, column, VGPU_OVERDRAFT)));
    }
}

uint64_t budget_limit_bytes(const struct gpu *gpu)
{
    uint64_t limit_bytes = VGPU_UNLIMITED;
    for (size_t depth = 0; depth < slices.count; depth++)
        limit_bytes = min_u64(limit_bytes, limits_shown(gpu, depth));
    return limit_bytes;
}

uint64_t budget_ceiling_bytes(const struct gpu *gpu)
{
    uint64_t ceiling_bytes = VGPU_UNLIMITED;
    for (size_t depth = 0; depth < slices.count; depth++)
        ceiling_bytes = min_u64(ceiling_bytes, limits_ceiling(gpu, depth));
    return ceiling_bytes;
}

static uint64_t live_use(struct gpu *gpu, size_t depth)
{
    struct vgpu_tenant *tenant = &process.tenants[depth];
    struct vgpu_column *column = gpu->shares[depth].column;
    if (!column && !(column = vgpu_ledger_find(tenant, gpu->node.gpu_id)))
        return 0;
    vgpu_ledger_reap(tenant, column);
    return vgpu_ledger_sum(tenant, column, VGPU_USED);
}

uint64_t budget_used_bytes(struct gpu *gpu)
{
    buffers_settle();
    prefetches_settle();
    return live_use(gpu, 0);
}

uint64_t budget_room_bytes(struct gpu *gpu)
{
    buffers_settle();
    prefetches_settle();
    uint64_t room_bytes = VGPU_UNLIMITED;
    for (size_t depth = 0; depth < slices.count; depth++) {
        uint64_t usable_bytes = limits_usable(limits_shown(gpu, depth), OWNER_APPLICATION);
        room_bytes = min_u64(room_bytes, subtract_or_zero(usable_bytes, live_use(gpu, depth)));
    }
    return room_bytes - room_bytes % BLOCK_BYTES;
}

uint64_t budget_free_bytes(const struct library *library, struct gpu *gpu, uint64_t driver_free_bytes)
{
    if (gpu->is_whole_card)
        driver_free_bytes = min_u64(driver_free_bytes, topology_card_free_bytes(library, &gpu->node));
    /* Borrowers hold this now, and have to give it back. */
    for (size_t depth = 0; depth < slices.count; depth++)
        driver_free_bytes = add_or_most(driver_free_bytes, limits_lent(gpu, depth));
    return min_u64(budget_room_bytes(gpu), driver_free_bytes - driver_free_bytes % BLOCK_BYTES);
}
