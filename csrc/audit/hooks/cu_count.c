#include "cu_count.h"

#include "cu_callers.h"
#include "grant/slices.h"

uint32_t cu_count_fillable(const struct gpu *gpu, const struct vgpu_mask *cus)
{
    const struct vgpu_geometry *geometry = &gpu->node.geometry;
    uint32_t poorest = geometry->cu_count;
    for (uint32_t xcd = 0; xcd < geometry->xcd_count; xcd++) {
        uint32_t count = 0;
        for (uint32_t cu = xcd; cu < geometry->cu_count; cu += geometry->xcd_count)
            count += vgpu_mask_has(cus, cu);
        poorest = (uint32_t)min_u64(poorest, count);
    }
    return poorest * geometry->xcd_count;
}

uint32_t cu_count_for(const struct gpu *gpu, const void *caller)
{
    return cu_caller_gets_card_count(caller) ? gpu->node.geometry.cu_count : cu_count_fillable(gpu, &gpu->cus);
}

static const char *variable(const struct library *library, const char *name)
{
    struct environment environment = slices.at_start;
    if (library->getenv)
        environment.getenv = (const char *(*)(const char *)) * library->getenv;
    return settings_get(&environment, name);
}

/* HIP takes "true" and any number but 0 for on. */
static bool counts_pairs(const struct library *library, const struct gpu *gpu)
{
    const char *value = variable(library, "GPU_ENABLE_WGP_MODE");
    uint64_t number = 0;
    return gpu->node.geometry.paired &&
           (!value || vgpu_equal(value, "true") || (vgpu_take_number(&value, 10, &number) && number));
}

/* The low `bit_count` bits of a hexadecimal number. Empty if it is not one. */
static struct vgpu_mask parse_global_mask(const char *text, uint32_t bit_count)
{
    if (text[0] == '0' && vgpu_lower(text[1]) == 'x')
        text += 2;
    struct vgpu_mask bits = {0};
    for (size_t length = vgpu_length(text), bit = 0; bit < bit_count && bit / 4 < length; bit++) {
        unsigned digit = vgpu_digit(text[length - 1 - bit / 4]);
        if (digit == 16)
            return (struct vgpu_mask){0};
        if (digit >> bit % 4 & 1)
            vgpu_mask_add(&bits, bit);
    }
    return bits;
}

/* What HIP makes of ROC_GLOBAL_CU_MASK if it was told `told_cus`. It cuts the mask to that many bits and ignores it if
 * none or all are set. Otherwise it counts the bits, also those beyond the slice. `cus` receives its queues' CUs. */
static struct hip_cu_counts with_global_mask(const struct gpu *gpu, const char *text, uint32_t told_cus,
                                             uint32_t cus_per_unit, struct vgpu_mask *cus)
{
    struct vgpu_mask bits = parse_global_mask(text, told_cus), relative = {0};
    uint32_t bit_count = vgpu_mask_count(&bits);
    bool is_narrowed = bit_count && bit_count < told_cus;
    for (uint32_t cu = 0; is_narrowed && cu < VGPU_MASK_BITS; cu++)
        if (vgpu_mask_has(&bits, cu / cus_per_unit))
            vgpu_mask_add(&relative, cu);
    *cus = vgpu_mask_translate(&relative, &gpu->cus);
    vgpu_mask_confine(cus, &gpu->cus, &gpu->node.geometry);

    uint32_t believed_cus = is_narrowed ? bit_count : told_cus, fillable_cus = cu_count_fillable(gpu, cus);
    return (struct hip_cu_counts){
        .told_cus = told_cus,
        .reported_cus = (uint32_t)min_u64(believed_cus, fillable_cus),
        .cus_per_unit = cus_per_unit,
        .is_narrowed = vgpu_mask_count(cus) < vgpu_mask_count(&gpu->cus),
        .can_overfill = believed_cus > fillable_cus,
    };
}

struct hip_cu_counts cu_count_for_hip(const struct library *rocr, const struct gpu *gpu)
{
    uint32_t fillable_cus = cu_count_fillable(gpu, &gpu->cus), cus_per_unit = counts_pairs(rocr, gpu) ? 2 : 1;
    const char *text = variable(rocr, "ROC_GLOBAL_CU_MASK");
    if (!text || !*text)
        return (struct hip_cu_counts){
            .told_cus = fillable_cus, .reported_cus = fillable_cus, .cus_per_unit = cus_per_unit};

    /* HIP reads the mask 32 bits at a time, and can abort in a last, partial word. So it is told a multiple of 32:
     * the next above the slice's count, unless HIP could then overfill and the next below selects the same CUs. */
    struct vgpu_mask upper_cus, lower_cus;
    uint32_t above = (vgpu_mask_count(&gpu->cus) + 31) / 32 * 32, below = fillable_cus / 32 * 32;
    struct hip_cu_counts upper = with_global_mask(gpu, text, above, cus_per_unit, &upper_cus);
    if (!upper.can_overfill || !below)
        return upper;
    struct hip_cu_counts lower = with_global_mask(gpu, text, below, cus_per_unit, &lower_cus);
    return !lower.can_overfill && vgpu_mask_count(&lower_cus) == vgpu_mask_count(&upper_cus) ? lower : upper;
}
