#include "grant_live.h"

static void copy_words(const uint32_t *words, size_t count, struct vgpu_mask *cus)
{
    for (size_t i = 0; i < COUNT_OF(cus->words); i++)
        cus->words[i] = i < count ? __atomic_load_n(&words[i], __ATOMIC_SEQ_CST) : 0;
}

bool vgpu_grant_read_cus(const struct vgpu_grant_gpu *entry, struct vgpu_mask *cus, uint32_t *check)
{
    copy_words(entry->cus.words, COUNT_OF(entry->cus.words), cus);
    /* A change writes the check first. So if there is still none, the set was as the grant was made. */
    *check = __atomic_load_n(&entry->cus_check, __ATOMIC_SEQ_CST);
    return !*check || *check == vgpu_mask_checksum(cus);
}

bool vgpu_grant_read_loan(const struct vgpu_grant_gpu *entry, struct vgpu_mask *cus, uint32_t *check)
{
    *check = __atomic_load_n(&entry->borrowed_cus_check, __ATOMIC_SEQ_CST);
    copy_words(entry->borrowed_cus, *check ? COUNT_OF(entry->borrowed_cus) : 0, cus);
    return !*check || *check == vgpu_mask_checksum(cus);
}

bool vgpu_grant_means_no_cus(const struct vgpu_grant *grant, const struct vgpu_mask *cus)
{
    return __atomic_load_n(&grant->flags, __ATOMIC_SEQ_CST) & VGPU_GRANT_ELASTIC && vgpu_mask_has(cus, VGPU_NO_CU) &&
           vgpu_mask_count(cus) == 1;
}

bool vgpu_grant_loans_hold(const struct vgpu_grant *grant, uint64_t now_ns)
{
    uint64_t seen_at_ns = __atomic_load_n(&grant->agent_seen_at_ns, __ATOMIC_SEQ_CST);
    return (now_ns > seen_at_ns ? now_ns - seen_at_ns : seen_at_ns - now_ns) < VGPU_LOAN_NS;
}
