/* What this process knows of its compute queues and their CUs. `process.queue_lock` guards all of it. */
#ifndef VGPU_COMPUTE_STATE_H
#define VGPU_COMPUTE_STATE_H

#include "mask.h"

enum { MAX_QUEUES = 1024 }; /* as many as the driver gives one process */

/* What the grants allow this process on one GPU. */
struct allowance {
    struct vgpu_mask own_cus; /* empty in a best-effort slice */
    struct vgpu_mask cus;     /* with the borrowed ones. While it is empty, the queues pause */
    uint32_t priority;
    uint64_t signature; /* of the grants that it was read from; never 0 */
};

struct queue {
    struct gpu *gpu;
    int fd;
    uint32_t id;

    /* As the program last asked. UPDATE_QUEUE replaces them all, so they are sent again with a pause or a priority. */
    uint64_t ring_address;
    uint32_t ring_bytes, asked_percentage, asked_priority;
    bool has_own_mask, is_cooperative;
    struct vgpu_mask own_mask; /* bit k is the slice's k-th CU */

    /* As the driver has them. */
    struct vgpu_mask cus;
    uint32_t priority;
    bool is_paused;
    bool is_refused; /* it was to be refused, but ROCr could not be told so at once */

    const uint64_t *write_index, *read_index; /* NULL where they may not be read */
    uint64_t seen_read_index;
};

struct gpu_compute {
    struct allowance allowance;
    struct vgpu_mask noted_cus; /* as in the ledgers */
    uint64_t failed_at_ns;      /* not 0: a queue is behind the allowance */
    uint64_t active_at_ns, paused_at_ns;
    bool has_unmaskable_queue;
    bool has_work, is_running, was_running; /* at this tick, and at the last */
    bool has_warned_of_failure, has_warned_of_cooperation, has_warned_of_pause;
};

#endif
