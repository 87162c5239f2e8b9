/* Memory sizes as people write them, and the rules that derive from a limit. */
#ifndef VGPU_SIZE_H
#define VGPU_SIZE_H

#include "text.h"

#define VGPU_UNLIMITED UINT64_MAX
#define VGPU_MAX_SIZE_BYTES (UINT64_C(1) << 44)

/* The least on which the ROCm runtime starts and runs a stream. */
#define VGPU_MIN_LIMIT_BYTES (16 * MIB)

/* The runtime crashes when its own allocations fail, so those up to this size may pass the limit, or spill. */
#define VGPU_OVERDRAFT_REQUEST_BYTES (8 * MIB)
/* The overdraft of a grant that was given no share of its own: eight ROCm 7 processes with 16 streams each need 416
 * MiB. */
#define VGPU_OVERDRAFT_BYTES (512 * MIB)

enum vgpu_size_result {
    VGPU_SIZE_OK,
    VGPU_SIZE_UNSET,
    VGPU_SIZE_WHOLE_GPU,
    VGPU_SIZE_MALFORMED,
    VGPU_SIZE_TOO_SMALL,
    VGPU_SIZE_TOO_LARGE,
};

/* `string` may be NULL. `*bytes` is VGPU_UNLIMITED for the whole GPU, and 0 for anything else but OK. */
enum vgpu_size_result vgpu_size_parse(const char *string, uint64_t *bytes);

/* For a size that does not parse: what is wrong, and how to put it right. */
const char *vgpu_size_problem(enum vgpu_size_result result);
void vgpu_size_hint(const char *string, char *hint, size_t capacity);

struct vgpu_size_text {
    char text[24];
};

/* As the commands spell it: "16 GiB", "1.5 GiB", "512 MiB". It rounds down. */
struct vgpu_size_text vgpu_size_text(uint64_t bytes);

/* The part of a limit that only the runtime's own allocations may use. */
static inline uint64_t vgpu_reserve_bytes(uint64_t limit_bytes)
{
    return min_u64(128 * MIB, limit_bytes / 8);
}

/* The most of a limit that queues' save areas may take. The others stay in host memory. */
static inline uint64_t vgpu_save_area_bytes(uint64_t limit_bytes)
{
    return limit_bytes / 32;
}

/* What a GPU holds back from booking unless its admin says otherwise. The slices' overdrafts come out of it. */
static inline uint64_t vgpu_held_back_bytes(uint64_t total_bytes)
{
    uint64_t wanted_bytes = total_bytes / 32 > 512 * MIB ? total_bytes / 32 : 512 * MIB;
    return min_u64(min_u64(wanted_bytes, 1024 * MIB), total_bytes / 8);
}

#endif
