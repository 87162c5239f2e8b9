/* What this process knows of its GPUs. None of it survives fork: a child has no driver memory, and needs its own slot.
 */
#ifndef VGPU_PROCESS_H
#define VGPU_PROCESS_H

#include "ledger.h"
#include "memory/mark.h"
#include "memory/records.h"
#include "mutex.h"
#include "settings.h"
#include "topology.h"

enum { MAX_GPU_NODES = 256, UNLISTED = MAX_GPU_NODES };

/* One slice's part in one GPU. */
struct share {
    const uint64_t *limit_bytes; /* in the mapped grant */
    struct vgpu_column *column;
    uint32_t grant_index;
};

struct gpu {
    struct gpu_node node;
    bool is_granted, is_masked, is_whole_card;
    uint64_t machine_index; /* its number in messages, as in `vgpu devices` */
    uint32_t position; /* among the GPUs that HSA lists in this process, or UNLISTED */
    struct vgpu_mask cus;
    uint64_t own_limit_bytes; /* where this process's variables tighten the innermost slice's */
    struct share shares[VGPU_MAX_NESTING];
    uint64_t render_device, render_inode; /* of the render node, once the runtime has opened it */
    bool is_apu;                          /* known from then on too */
    uint64_t total_bytes;                 /* 0 if unknown */
    uint64_t last_refused_bytes, last_refused_at_ns;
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
    uint32_t pid;
    uint32_t gpu_count;
    uint32_t priority;
    uint32_t unmasked_queue_count;
    bool oversubscribes, hides_gpus;
    struct cu_settings cu_settings;
    bool has_warned_of_spills, has_warned_of_sharing;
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
} __attribute__((aligned(4096)));

extern struct process process;

/* Call before the first hook can run. */
void process_prepare(void);

/* Takes this process's slots if it has none yet. False if the GPU is refused, which it says once. */
bool process_join(const struct library *library);

static inline bool process_is_joined(void)
{
    return __atomic_load_n(&process.stage, __ATOMIC_ACQUIRE) == PROCESS_JOINED;
}

/* Takes `process.lock` and makes the GPUs readable without taking a slot. If it returns true, call process_unwatch. */
bool process_watch(const struct library *library);
void process_unwatch(void);

/* What ROCr must read in place of this ROCR_VISIBLE_DEVICES. NULL, in or out, is unset. */
const char *process_visible_devices(const struct library *library, const char *value);

/* NULL unless the GPU is in the slice. */
struct gpu *process_gpu(uint32_t gpu_id);
struct gpu *process_gpu_at(uint32_t pci_domain, uint32_t pci_location);

#endif
