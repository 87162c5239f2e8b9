/* The memory limit of one GPU: who may take how much, and what programs are told. */
#ifndef VGPU_BUDGET_H
#define VGPU_BUDGET_H

#include "grant/process.h"
#include "marks.h"
#include "size.h"

/* Bytes that are counted in every slice's ledger while the driver is being asked for them. */
struct claim {
    struct charge charge;
    uint64_t slice_used_bytes[VGPU_MAX_NESTING];
    bool should_spill; /* if it was refused: ask for host memory instead */
};

static inline uint64_t whole_pages(uint64_t bytes)
{
    return (min_u64(bytes, UINT64_MAX - PAGE_BYTES) + PAGE_BYTES - 1) & ~(PAGE_BYTES - 1);
}

/* The runtime crashes if one of its own small allocations fails. So these may overdraw, and then spill. */
static inline bool budget_is_vital(enum owner owner, uint64_t bytes)
{
    return owner == OWNER_RUNTIME && bytes <= VGPU_OVERDRAFT_REQUEST_BYTES;
}

/* May wait for the agent. False if a limit refuses. It reports that, unless the claim should spill. */
bool budget_claim(struct gpu *gpu, enum owner owner, uint64_t bytes, struct claim *claim);

/* The memory exists now, so it counts towards the peak. If it does not, refund the claim's charge instead. */
void budget_confirm(const struct claim *claim);
void budget_refund(const struct charge *charge);

/* SHORTAGE_NONE if a slice is within its limit, now that it lists one more shared buffer. That then counts towards
 * the peak. */
enum shortage budget_admit(struct gpu *gpu, uint32_t depth);

/* Bracket an allocating call of the application's. budget_end_call returns `status`, of which 0 is success. */
static inline struct mark_scope budget_begin_call(void)
{
    return mark_enter(MARK_ALLOCATING);
}

void budget_report_call(struct mark_scope scope);

static inline int budget_end_call(struct mark_scope scope, int status)
{
    if (status)
        budget_report_call(scope);
    mark_leave(scope);
    return status;
}

/* The tightest limit on this process as programs see it, and the most that loans could make it. Or VGPU_UNLIMITED. */
uint64_t budget_limit_bytes(const struct gpu *gpu);
uint64_t budget_ceiling_bytes(const struct gpu *gpu);

/* What the slice's live processes hold. */
uint64_t budget_used_bytes(struct gpu *gpu);

/* The largest allocation that the limits would grant the application with no new loan. */
uint64_t budget_room_bytes(struct gpu *gpu);

/* The same, but no more than the card has left, of which `driver_free_bytes` is KFD's view. */
uint64_t budget_free_bytes(const struct library *library, struct gpu *gpu, uint64_t driver_free_bytes);

#endif
