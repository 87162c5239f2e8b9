#include "allowance.h"

#include "slices.h"

static uint32_t priority_now(void)
{
    bool any_low = process.has_lowered_priority, all_high = true;
    /* Any slice, or the process itself, may lower the priority. Only all slices together can raise it. */
    for (size_t depth = 0; depth < slices.count; depth++) {
        uint32_t priority = __atomic_load_n(&slices.list[depth].grant->priority, __ATOMIC_RELAXED);
        any_low |= priority == VGPU_PRIORITY_LOW;
        all_high &= priority == VGPU_PRIORITY_HIGH;
    }
    return any_low ? VGPU_PRIORITY_LOW : all_high ? VGPU_PRIORITY_HIGH : VGPU_PRIORITY_UNCHANGED;
}

static uint64_t sign(uint64_t signature, uint32_t cus_check, uint32_t loan_check)
{
    signature = (signature ^ ((uint64_t)cus_check << 32 | loan_check)) * UINT64_C(0x9e3779b97f4a7c15);
    return (signature ^ signature >> 32) | 1;
}

static uint64_t sign_priority(uint32_t priority)
{
    return sign(0, priority, 0);
}

static bool may_borrow(size_t depth, uint64_t loans_at_ns)
{
    return loans_at_ns && vgpu_grant_loans_hold(slices.list[depth].grant, loans_at_ns);
}

uint64_t allowance_signature(const struct gpu *gpu, uint64_t loans_at_ns)
{
    uint64_t signature = sign_priority(priority_now());
    for (size_t depth = slices.count; depth--;) {
        const struct vgpu_grant_gpu *entry = gpu->shares[depth].entry;
        if (!entry)
            continue;
        uint32_t loan_check = __atomic_load_n(&entry->borrowed_cus_check, __ATOMIC_SEQ_CST);
        signature = sign(signature, __atomic_load_n(&entry->cus_check, __ATOMIC_SEQ_CST),
                         may_borrow(depth, loans_at_ns) ? loan_check : 0);
    }
    return signature;
}

/* The nearest valid part of `within`. If the slice has moved away from `wanted`, as many CUs as it started with. */
static struct vgpu_mask confined(const struct gpu *gpu, const struct vgpu_mask *wanted, const struct vgpu_mask *within)
{
    struct vgpu_mask cus = vgpu_mask_common(wanted, within);
    if (vgpu_mask_is_empty(within))
        return cus;
    if (vgpu_mask_is_empty(&cus)) {
        struct vgpu_mask as_many = vgpu_mask_first(vgpu_mask_count(&gpu->cus));
        cus = vgpu_mask_translate(&as_many, within);
    }
    vgpu_mask_confine(&cus, within, &gpu->node.geometry);
    return cus;
}

/* Narrows what the outer slices allow to `wanted`, which is empty for best effort, and adds a loan. */
static void narrow(const struct gpu *gpu, const struct vgpu_mask *wanted, const struct vgpu_mask *loan,
                   struct allowance *allowance)
{
    const struct vgpu_mask outer_cus = allowance->cus;
    if (vgpu_mask_is_empty(wanted)) {
        allowance->cus = allowance->own_cus = *wanted;
    } else {
        allowance->own_cus = confined(gpu, wanted, &allowance->own_cus);
        struct vgpu_mask reach = vgpu_mask_union(wanted, &allowance->own_cus);
        allowance->cus = confined(gpu, &reach, &outer_cus);
    }
    struct vgpu_mask usable = vgpu_mask_common(loan, &outer_cus), with_loan = vgpu_mask_union(&allowance->cus, &usable);
    /* With a loan that leaves an XCD open, the queues would run on all of that XCD. */
    if (vgpu_mask_check(&with_loan, &gpu->node.geometry) == VGPU_MASK_OK)
        allowance->cus = with_loan;
}

/* A set that was all of the one around it stays all of it, however that changes, until it is changed itself. */
static bool covers(struct covering *covering, uint32_t check, const struct vgpu_mask *cus,
                   const struct allowance *outer)
{
    if (!covering->is_known || covering->check != check)
        *covering = (struct covering){true, vgpu_mask_equal(cus, &outer->own_cus), check};
    return covering->covers;
}

static bool apply_slice(struct gpu *gpu, size_t depth, uint64_t loans_at_ns, struct allowance *allowance)
{
    struct share *share = &gpu->shares[depth];
    struct vgpu_mask cus, loan = {0}, all = vgpu_mask_first(gpu->node.geometry.cu_count);
    uint32_t cus_check, loan_check = 0;
    if (!vgpu_grant_read_cus(share->entry, &cus, &cus_check) ||
        (may_borrow(depth, loans_at_ns) && !vgpu_grant_read_loan(share->entry, &loan, &loan_check)))
        return false;
    allowance->signature = sign(allowance->signature, cus_check, loan_check);
    if (vgpu_mask_is_empty(&cus))
        return true;
    struct vgpu_mask real = vgpu_mask_common(&cus, &all);
    if (vgpu_mask_is_empty(&real) && !vgpu_grant_means_no_cus(slices.list[depth].grant, &cus))
        return false;
    if (!covers(&share->covering, cus_check, &real, allowance))
        narrow(gpu, &real, &loan, allowance);
    return true;
}

bool allowance_read(struct gpu *gpu, uint64_t loans_at_ns, struct allowance *allowance)
{
    allowance->cus = allowance->own_cus = vgpu_mask_first(gpu->node.geometry.cu_count);
    allowance->priority = priority_now();
    allowance->signature = sign_priority(allowance->priority);
    for (size_t depth = slices.count; depth--;)
        if (gpu->shares[depth].entry && !apply_slice(gpu, depth, loans_at_ns, allowance))
            return false;
    if (!vgpu_mask_is_empty(&gpu->variable_cus) && !covers(&gpu->variable_covering, 0, &gpu->variable_cus, allowance))
        narrow(gpu, &gpu->variable_cus, &(struct vgpu_mask){0}, allowance);
    return true;
}
