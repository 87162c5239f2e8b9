/* What this process knows of its GPUs. None of it survives fork: a child has no driver memory, and needs its own slot.
 */
#ifndef VGPU_PROCESS_H
#define VGPU_PROCESS_H

#include "compute/state.h"
#include "ledger.h"
#include "memory/mark.h"
#include "memory/records.h"
#include "mutex.h"
#include "settings.h"
#include "topology.h"

enum { MAX_GPU_NODES = 256, UNLISTED = MAX_GPU_NODES };

/* Whether a CU set was all of the set around it, when it had this check. */
struct covering {
    bool is_known, covers;
    uint32_t check;
};

/* One slice's part in one GPU. */
struct share {
    const uint64_t *limit_bytes; /* in the mapped grant */
    const struct vgpu_grant_gpu *entry; /* NULL if the grant does not list the GPU */
    struct vgpu_column *column;
    struct vgpu_tick *tick; /* NULL if the ledger had no room for it */
    uint32_t grant_index;
    struct covering covering;
    uint64_t timed_out_ns, waited_absence; /* of waits for memory; see loans.c */
};

struct gpu {
    struct gpu_node node;
    bool is_granted, is_whole_card;
    bool is_masked, is_best_effort; /* these and `cus` are as the process started, and decide what it is told */
    uint64_t machine_index; /* its number in messages, as in `vgpu devices` */
    uint32_t position; /* among the GPUs that HSA lists in this process, or UNLISTED */
    struct vgpu_mask cus;
    uint64_t own_limit_bytes; /* where this process's variables tighten the innermost slice's */
    struct share shares[VGPU_MAX_NESTING];
    uint64_t render_device, render_inode; /* of the render node, once the runtime has opened it */
    bool is_apu;                          /* known from then on too */
    uint64_t total_bytes;                 /* 0 if unknown */
    uint64_t last_refused_bytes, last_refused_at_ns;
    struct mutex loan_lock;        /* held while an allocation waits for the agent */
    struct vgpu_mask variable_cus; /* from this process's own HSA_CU_MASK, or empty */
    struct covering variable_covering;
    struct gpu_compute compute;
};

enum process_stage {
    PROCESS_NEW,
    PROCESS_WATCHING, /* it has asked an SMI library about memory, which needs no slot */
    PROCESS_JOINED,
    PROCESS_REFUSED,
};

struct process {
    enum process_stage stage;
    struct mutex lock;         /* for changing the stage, and for reading the GPUs while watching */
    struct mutex sharing_lock; /* for shared buffers, which take several steps to change; before any shard's */
    struct mutex tally_lock;   /* for this process's tallies in the ledgers; after any other */
    struct mutex queue_lock;   /* for the queues and each GPU's `compute`; with no other */
    uint32_t pid;
    uint32_t gpu_count;
    uint32_t queue_count, refused_queue_count;
    bool oversubscribes, hides_gpus, has_lowered_priority;
    bool has_records, has_ticked, may_borrow_cus, has_announced_recall;
    uint64_t fault_events[4]; /* one for each runtime that is up; see events.c */
    uint64_t ticked_at_ns, warned_ends_ns[VGPU_MAX_NESTING];
    struct cu_settings cu_settings;
    bool has_warned_of_spills, has_warned_of_sharing, has_asked_for_slice;
    uint64_t managed_count, lingering_count, save_area_count, prefetch_count; /* of records */
    const struct site *kfd_site; /* how the last prefetch reached the driver */
    int kfd_fd;
    uint64_t logged_refusal_at_ns;
    uint64_t watched_choice_hash; /* of ROCR_VISIBLE_DEVICES, when the GPUs were last listed */
    struct vgpu_tenant tenants[VGPU_MAX_NESTING];
    struct record_shard shards[RECORD_SHARDS];
    struct mark marks[MARK_COUNT];
    uint32_t gpu_ids[MAX_GPU_NODES]; /* apart from `gpus`, so that a search reads few cache lines */
    struct gpu gpus[MAX_GPU_NODES];
    char visible_devices[sizeof "255," * VGPU_MAX_GPUS]; /* the chosen GPUs, as ROCr numbers them */
    struct queue queues[MAX_QUEUES];
} __attribute__((aligned(4096)));

extern struct process process;

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name that is being declared */
#define FOR_EACH_GRANTED_GPU(gpu)                                                                                      \
    for (struct gpu *gpu = process.gpus; gpu < process.gpus + process.gpu_count; gpu++)                                \
        if (gpu->is_granted)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Call before the first hook can run. */
void process_prepare(void);

/* Takes this process's slots if it has none yet. False if the GPU is refused, which it says once. */
bool process_join(const struct library *library);

static inline bool process_is_joined(void)
{
    return __atomic_load_n(&process.stage, __ATOMIC_ACQUIRE) == PROCESS_JOINED;
}

/* Whether a runtime is up that will give this process ticks. */
bool process_can_tick(void);

/* Takes `process.lock` and makes the GPUs readable without taking a slot. If it returns true, call process_unwatch. */
bool process_watch(const struct library *library);
void process_unwatch(void);

/* What ROCr must read in place of this ROCR_VISIBLE_DEVICES. NULL, in or out, is unset. */
const char *process_visible_devices(const struct library *library, const char *value);

/* NULL unless the GPU is in the slice. */
struct gpu *process_gpu(uint32_t gpu_id);
struct gpu *process_gpu_at(uint32_t pci_domain, uint32_t pci_location);

#endif
