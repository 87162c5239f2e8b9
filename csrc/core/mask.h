/* Sets of compute units: HSA_CU_MASK's grammar, and which sets the hardware honours. */
#ifndef VGPU_MASK_H
#define VGPU_MASK_H

#include "text.h"

#define VGPU_MASK_BITS 1024 /* the most that the driver takes */

struct vgpu_mask {
    uint32_t words[VGPU_MASK_BITS / 32];
};

struct vgpu_geometry {
    uint32_t cu_count;
    uint32_t xcd_count; /* CU i lies on XCD i % xcd_count */
    bool paired;        /* CUs 2k and 2k+1 form a WGP and switch together */
};

enum vgpu_mask_result {
    VGPU_MASK_OK,
    VGPU_MASK_NO_COLON,
    VGPU_MASK_BAD_GPU_LIST,
    VGPU_MASK_BAD_CU_LIST,
    VGPU_MASK_BACKWARDS,
    VGPU_MASK_REPEATED_GPU,
    VGPU_MASK_REPEATED_CU,
    VGPU_MASK_EMPTY,
    VGPU_MASK_BEYOND_GPU,
    VGPU_MASK_SPLIT_PAIR,
    VGPU_MASK_OPEN_XCD,
};

const char *vgpu_mask_problem(enum vgpu_mask_result result);

/* Parses all of an HSA_CU_MASK value, refusing whatever ROCr would silently drop. `gpus` receives every index that
 * it names, and `cus` the set of `gpu_index`, which is empty if that GPU is not named. `string` may be NULL. */
enum vgpu_mask_result vgpu_mask_parse(const char *string, uint32_t gpu_index, struct vgpu_mask *cus,
                                      struct vgpu_mask *gpus);

/* Parses the part after the colon alone: "0-75,80" or "0xff". Numbers from VGPU_MASK_BITS up are left out. */
enum vgpu_mask_result vgpu_mask_parse_list(const char *string, struct vgpu_mask *cus);
void vgpu_mask_format(const struct vgpu_mask *cus, char *buffer, size_t capacity);

/* The hardware ignores a mask that splits a pair, and runs an XCD that has no bit unmasked. */
enum vgpu_mask_result vgpu_mask_check(const struct vgpu_mask *cus, const struct vgpu_geometry *geometry);

/* Makes `cus` the nearest valid subset of `within`, which must be valid. With nothing in common, that is all of it. */
void vgpu_mask_confine(struct vgpu_mask *cus, const struct vgpu_mask *within, const struct vgpu_geometry *geometry);

/* Reads bit k of `relative` as the k-th CU of `within`. */
struct vgpu_mask vgpu_mask_translate(const struct vgpu_mask *relative, const struct vgpu_mask *within);

struct vgpu_mask vgpu_mask_first(uint32_t count);
struct vgpu_mask vgpu_mask_common(const struct vgpu_mask *a, const struct vgpu_mask *b);
struct vgpu_mask vgpu_mask_union(const struct vgpu_mask *a, const struct vgpu_mask *b);
bool vgpu_mask_contains(const struct vgpu_mask *whole, const struct vgpu_mask *part);
bool vgpu_mask_equal(const struct vgpu_mask *a, const struct vgpu_mask *b);
bool vgpu_mask_is_empty(const struct vgpu_mask *mask);
uint32_t vgpu_mask_count(const struct vgpu_mask *mask);

/* Never 0. It is stored beside a set that changes in place. */
uint32_t vgpu_mask_checksum(const struct vgpu_mask *mask);

static inline bool vgpu_mask_has(const struct vgpu_mask *mask, uint64_t bit)
{
    return bit < VGPU_MASK_BITS && (mask->words[bit / 32] >> (bit % 32) & 1);
}

static inline void vgpu_mask_add(struct vgpu_mask *mask, uint64_t bit)
{
    if (bit < VGPU_MASK_BITS)
        mask->words[bit / 32] |= UINT32_C(1) << (bit % 32);
}

#endif
