/* The stored formats of a slice: its grant and its ledger. Little-endian, with no implicit padding.
 *
 * Shims and readers of different releases share these files. Reserved bytes are written as zero and ignored, so a
 * field may be added there without a new version, provided that zero means what the older code does.
 */
#ifndef VGPU_REGION_H
#define VGPU_REGION_H

#include "mask.h"

#define VGPU_GRANT_NAME "grant"
#define VGPU_LEDGER_NAME "ledger"
#define VGPU_LINK_NAME "vgpu-slice.so"

#define VGPU_GRANT_MAGIC UINT64_C(0x544e524755504756)  /* "VGPUGRNT" */
#define VGPU_LEDGER_MAGIC UINT64_C(0x5247444c55504756) /* "VGPULDGR" */
#define VGPU_GRANT_VERSION 1
#define VGPU_LEDGER_VERSION 1

#define VGPU_MAX_GPUS 128
#define VGPU_MAX_SLOTS 4096
#define VGPU_MAX_NESTING 4
#define VGPU_RECENT_REFUSALS 32
#define VGPU_MAX_HOLDINGS 32768

/* Byte-range locks, which the kernel drops when their holder dies. Every process of a slice read-locks the first on
 * the grant's file. The owner of ledger slot i write-locks VGPU_FIRST_SLOT_LOCK + i on the ledger. */
#define VGPU_HOLD_LOCK 0
#define VGPU_FIRST_SLOT_LOCK 1

/* Loans hold for this long after the agent's last sign of life, and then lapse by themselves. */
#define VGPU_LOAN_NS UINT64_C(4000000000)
/* Only a GPU's first CUs can be borrowed. No GPU has so many. */
#define VGPU_LENDABLE_CUS 512
/* In an elastic grant, a set of this CU alone means none. An older shim refuses such a GPU; it would take an empty set
 * for all CUs. */
#define VGPU_NO_CU (VGPU_MASK_BITS - 1)

enum vgpu_priority { VGPU_PRIORITY_UNCHANGED, VGPU_PRIORITY_HIGH, VGPU_PRIORITY_LOW };

enum vgpu_grant_flag {
    VGPU_GRANT_OVERSUBSCRIBE = 1,
    VGPU_GRANT_HAS_VISIBLE_DEVICES = 2,
    /* Recorded from the environment by the first process: gpus[i] is the i-th visible GPU and has no gpu_id. */
    VGPU_GRANT_FROM_ENVIRONMENT = 4,
    /* An index in a process's ROCR_VISIBLE_DEVICES counts the slice's GPUs. Without it, the machine's. */
    VGPU_GRANT_COUNTS_OWN_GPUS = 8,
    /* It lends or borrows, so its processes tick fast, and tell the agent when they wake. Changes in place. */
    VGPU_GRANT_ELASTIC = 16,
    /* A guarantee needs the memory that it borrowed, and its GPU processes are being ended. Changes in place. */
    VGPU_GRANT_RECALLED = 32,
};

/* `limit_bytes` and `cus` are the guarantee, and all that an older shim reads. Sizes and times change in place by an
 * atomic store. A CU set changes by one write that includes its check, so a reader can tell when it saw half of one. */
struct vgpu_grant_gpu {
    uint64_t limit_bytes;         /* or VGPU_UNLIMITED */
    uint64_t limit_variable_hash; /* of HIP_DEVICE_MEMORY_LIMIT_<i> */
    uint32_t gpu_id;              /* KFD's */
    uint32_t machine_number;      /* for messages: its index in `vgpu devices` plus 1, or 0 if that is not recorded */
    uint64_t max_bytes;           /* how far a loan may raise the limit; 0 if it borrows no memory */
    uint64_t borrowed_bytes;      /* adds to the limit while the loans hold */
    uint64_t lent_bytes;          /* the part of the limit that others hold, until it is cleared here */
    uint64_t answered_at_ns;      /* every request for memory up to this time has had its answer */
    uint32_t borrowed_cus[VGPU_LENDABLE_CUS / 32]; /* add to `cus` while the loans hold */
    uint32_t borrowed_cus_check;                   /* see vgpu_mask_checksum */
    uint32_t cus_check;                            /* 0 where `cus` has never changed */
    struct vgpu_mask cus;                          /* empty: all of them */
};

/* The file may end after the last entry of `gpus` that is in use. */
struct vgpu_grant {
    uint64_t magic;
    uint32_t version;
    uint32_t flags;
    uint64_t ledger_id;
    uint32_t gpu_count;
    uint32_t priority;
    uint64_t overdraft_bytes;        /* the runtime's share of unbooked memory, on each GPU. Changes in place */
    uint64_t other_gpus_limit_bytes; /* from the environment: for visible GPUs beyond gpu_count */
    uint64_t limit_variable_hash;    /* of HIP_DEVICE_MEMORY_LIMIT as exported; see vgpu_hash */
    uint64_t mask_variable_hash;     /* of HSA_CU_MASK */
    uint64_t agent_seen_at_ns;       /* by the wall clock, which containers share. See VGPU_LOAN_NS */
    uint64_t recall_ns;              /* the longest that the agent takes to get lent memory back */
    uint64_t warned_end_ns;          /* an end by a time limit, of which each GPU process warns. Changes in place */
    uint64_t is_idle_end;            /* whether GPU work would put that end off */
    uint64_t reserved[20];
    char name[256];
    char problem[512]; /* not empty: why GPU use is refused */
    char visible_devices[3072];
    struct vgpu_grant_gpu gpus[VGPU_MAX_GPUS];
};

/* A counter holds bytes in its low bits and its owner's generation above them; 0 has no owner. */
#define VGPU_COUNTER_BITS 48
#define VGPU_COUNTER_BYTES ((UINT64_C(1) << VGPU_COUNTER_BITS) - 1)

/* USED is everything. The others are parts of it; what is neither RUNTIME nor MANAGED is the application's. */
enum vgpu_counter { VGPU_USED, VGPU_RUNTIME, VGPU_MANAGED, VGPU_OVERDRAFT, VGPU_COUNTER_KINDS };

/* A tally is one word: from the top, its owner's generation and slot, a flag, and a number of pages. See tally.h. */
#define VGPU_TALLY_SLOT_SHIFT 36
#define VGPU_TALLY_OF_MAKER (UINT64_C(1) << 35)
#define VGPU_TALLY_PAGES (VGPU_TALLY_OF_MAKER - 1)

/* How much a process's queues, or a slice's, have had to do. Times are by the wall clock. */
struct vgpu_activity {
    uint64_t active_at_ns; /* also while a paused queue has work, which is not busy time */
    uint64_t busy_ms;
    uint64_t counted_until_ms;
    uint32_t recent[12]; /* the busy time in each of the last seconds; see ticks.c */
};

/* Figures of the whole slice. The peaks and the refusals outlive the processes. */
struct vgpu_totals {
    uint64_t peak_bytes;
    uint64_t peak_overdraft_bytes; /* the furthest that an overdraft took the slice past its limit */
    uint64_t refusal_count;
    uint64_t reaped_at_ns;
    uint32_t pci_domain, pci_location; /* as in the KFD topology */
    uint32_t grant_index;              /* the GPU's place in the slice's own order */
    uint32_t holding_reach;            /* how far a holding may lie from its hash; 0 until the holdings are backed */
    uint64_t import_count;             /* no fewer than the holdings of importers */
    uint64_t peak_spilled_bytes;
    uint64_t spills[320];    /* a tally for each process whose runtime has memory in the host instead of in VRAM */
    uint64_t save_areas[64]; /* and for each that has queues' save areas in VRAM: a part of RUNTIME */
    struct vgpu_activity activity;
    uint32_t has_ticked; /* 1 once any process has */
    uint32_t padding;
    uint64_t used_mib_ms; /* memory in use over time, which each process adds to at its ticks */
    uint64_t busy_cu_ms;  /* busy time, times the CUs that the queues had, borrowed ones included */
    uint32_t reserved[216];
};

/* One GPU. Counters of a kind lie side by side, because every allocation sums them. */
struct vgpu_column {
    uint64_t counters[VGPU_COUNTER_KINDS][VGPU_MAX_SLOTS];
    struct vgpu_totals totals;
};

struct vgpu_slot {
    uint32_t generation; /* 1 to 65535 */
    uint32_t pid;        /* as the process sees it */
    uint64_t pid_namespace_inode;
    uint64_t joined_at_ns;
    uint32_t uid;
    uint32_t reserved;
    uint64_t host_bytes;      /* host memory that the driver has pinned for it; under no limit */
    uint64_t mapping_address; /* of the ledger; 0 unless closing descriptors would end the slot's lock */
    char name[16];
};

struct vgpu_refusal {
    uint64_t at_ns; /* 0 while it is unused or being written */
    uint64_t request_bytes, used_bytes, limit_bytes;
    uint32_t gpu_id, pid;
    uint64_t pid_namespace_inode;
    uint64_t reserved[2];
};

struct vgpu_ledger_head {
    uint64_t magic;
    uint32_t version;
    uint32_t slot_count; /* only grows; the slots beyond it have never been used */
    uint64_t id;         /* the grant's ledger_id; 0 while the first process records the environment */
    uint64_t created_at_ns;
    uint64_t refusal_sequence;
    uint32_t recorder_pid; /* of the process whose environment is the grant */
    uint32_t bell;         /* always 0; a process writes it to wake the agent */
    uint32_t reserved[372];
    uint32_t gpu_ids[VGPU_MAX_GPUS]; /* of each column; filled from the front */
    struct vgpu_refusal refusals[VGPU_RECENT_REFUSALS];
};

/* The file is sparse and grows on demand: a part is backed by storage before it is first touched. */
struct vgpu_ledger {
    struct vgpu_ledger_head head;
    struct vgpu_grant grant; /* only with no slice folder; otherwise zeros */
    struct vgpu_slot slots[VGPU_MAX_SLOTS];
    struct vgpu_column columns[VGPU_MAX_GPUS];
};

/* One process keeps one shared buffer. See holdings.h. */
struct vgpu_holding {
    uint64_t tally;
    uint64_t key;
};

/* A hash table for each column. They follow the ledger in its file, and are backed at the first export. */
struct vgpu_holdings {
    struct vgpu_holding list[VGPU_MAX_HOLDINGS];
    uint64_t reserved[512];
};

/* One process's record of one GPU. There is one for each slot of each column, after the holdings. See ticks.h. */
struct vgpu_tick {
    uint64_t joined_at_ns; /* as in the slot. If it differs, the slot's owner has no record */
    uint64_t ticked_at_ns; /* also set as a process that will tick joins */
    uint64_t asked_at_ns;
    uint64_t wanted_bytes; /* the limit that an allocation is waiting for, or 0 */
    struct vgpu_mask cus; /* that its queues may be using. A CU is here before it is used */
    struct vgpu_activity activity;
    uint64_t reserved[3];
};

_Static_assert(sizeof(struct vgpu_tick) == 256, "released layout");
_Static_assert(offsetof(struct vgpu_grant, gpus) == 4096, "released layout");
_Static_assert(sizeof(struct vgpu_grant_gpu) == 256, "released layout");
_Static_assert(sizeof(struct vgpu_ledger_head) == 4096, "released layout");
_Static_assert(sizeof(struct vgpu_slot) == 64, "released layout");
_Static_assert(sizeof(struct vgpu_column) == 132 * KIB, "released layout");

#endif
