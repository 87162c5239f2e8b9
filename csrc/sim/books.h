/* The books: one sparse file that all processes of a simulated machine map. All zeros is an idle machine.
 *
 * Nothing in it is locked, so a process that is stopped or killed at any instruction stalls nobody.
 * Each process writes only its own counters, and a total is the sum over the processes that are alive.
 */
#ifndef VGPU_SIM_BOOKS_H
#define VGPU_SIM_BOOKS_H

#include "abi.h"

#define MAX_GPUS 128
#define MAX_PROCESSES 4096
#define MAX_BUFFERS (1U << 21) /* in one process */
#define MAX_SHARED_BUFFERS 65536
#define MAX_HOLDERS 32 /* processes with a handle on one shared buffer */
#define MAX_QUEUE_RECORDS (1U << 18)
#define MAX_MASK_RECORDS (1U << 19)
#define MAX_PAUSE_RECORDS (1U << 19)
#define MAX_RUNNING 256 /* launches on one GPU */
#define MAX_CUS (CU_MASK_WORDS * 32UL)
#define WAVES_PER_CU 32

/* One record of the machine's `gpus` file, which vgpu.simulator.tree writes. */
struct gpu {
    u32 id, render_minor, gfx_version, device_id, cus, xcds;
    u64 total_bytes;
    char pci_address[15];
    bool is_apu;
};

/* The time for which changes of queues have stopped launches, and when the last stop ends. */
struct stalls {
    u64 total_ns, until_ns;
};

struct gpu_books {
    u64 grants; /* changes with every allocation; see books_charge */
    u64 peak_bytes;
    u64 graphics_bytes;
    u64 refusals;
    u64 last_packet_ns;
    u64 mask_changes, queue_updates; /* the calls that succeeded */
    u64 running_extent;
    struct stalls stalls;
    u64 padding[6];
};

/* What one process holds on one GPU. */
struct usage {
    u64 vram_bytes;
    u64 kfd_handle_bytes;  /* the figure in sysfs: the part that still has its KFD handle, and migrated memory */
    u64 gem_created_bytes; /* the part that KFD does not know of */
    u64 peak_bytes;
};

struct process_record {
    u64 pid_namespace;
    u32 pid;
    u32 buffer_extent; /* how much of its buffer file is in use */
    u64 live_buffers;
};

enum origin { ORIGIN_KFD, ORIGIN_GEM, ORIGIN_IMPORT };

/* An item of a process's own file, processes/<slot>. */
struct buffer {
    u32 link;
    u32 flags;
    u64 bytes;
    u64 address;
    u32 handles; /* KFD and GEM */
    u32 gem_handles;
    u32 shared; /* index of its shared buffer plus one; 0 while private */
    u8 gpu;
    u8 origin;
    bool anonymous; /* its contents are an anonymous mapping at `address` */
};

/* A buffer that was exported. Its contents are the file buffers/<serial>, which is also its dma-buf. */
struct shared_buffer {
    u64 state; /* see shared.c */
    u64 inode;
    u64 bytes;
    u32 payer; /* the owner whose counter includes it; if none is alive, it counts by itself */
    u32 gpu;
    u32 flags;
    u32 holders[MAX_HOLDERS];
    struct buffer_metadata metadata;
};

/* What a queue did under one mask, or under none. */
struct work {
    u64 packets;
    u64 cu_ns; /* only on a machine with a clock */
};

/* Queue, mask and pause records are only ever appended, so they outlive their process. */
struct queue_record {
    u32 owner; /* written last */
    u32 pid, gpu, type, priority, destroyed, paused;
    u64 launches, skipped_blits;
    struct work unmasked;
};

/* What KFD's sysfs shows of the queue whose record has the same index. */
struct queue_details {
    u32 id, ring_bytes;
};

/* The open render node that a process gave KFD, and that its memory on that GPU is shown under. */
struct vm_file {
    u32 owner, serial;
};

struct mask_record {
    u32 queue; /* index of its queue record plus one; written last */
    u32 words[CU_MASK_WORDS];
    u64 at_ns;
    struct work work;
};

/* A queue was paused or resumed. */
struct pause_record {
    u32 queue; /* as in a mask record */
    u32 paused;
    u64 at_ns;
};

/* A launch that is using CUs now. */
struct running {
    u32 owner; /* 0, or a dead one, in a free record */
    u32 waves;
    u64 until_ns;
    float demand; /* the part of each of its CUs that it could keep busy */
    u32 cus[CU_MASK_WORDS];
};

static inline bool has_cu(const u32 *words, u32 cu)
{
    return words[cu / 32] >> cu % 32 & 1;
}

struct fault {
    u32 failures_left, error;
    u64 delay_ns;
};

struct books {
    u64 slot_extent, shared_extent, queue_count, mask_count, pause_count, opens, exports;
    u64 switches; /* of partition modes; each rewrites the `gpus` file */
    struct gpu_books gpus[MAX_GPUS];
    struct fault kfd_faults[CALL_NUMBERS], drm_faults[CALL_NUMBERS];
    u64 slot_states[MAX_PROCESSES];
    struct process_record processes[MAX_PROCESSES];
    struct usage usage[MAX_GPUS][MAX_PROCESSES];
    struct shared_buffer shared[MAX_SHARED_BUFFERS];
    struct queue_record queues[MAX_QUEUE_RECORDS];
    struct mask_record masks[MAX_MASK_RECORDS];
    struct pause_record pauses[MAX_PAUSE_RECORDS];
    struct queue_details queue_details[MAX_QUEUE_RECORDS];
    struct vm_file vm_files[MAX_GPUS][MAX_PROCESSES];
    u64 migrated_bytes[MAX_GPUS][MAX_PROCESSES]; /* host memory that a prefetch moved into VRAM */
    struct running running[MAX_GPUS][MAX_RUNNING];
};

struct machine {
    const char *folder;
    struct books *books;
    bool has_clock;
    u64 stall_ns; /* of each change of a queue */
    u64 switches; /* the books' count when `gpus` was read */
    u32 gpu_count;
    struct gpu gpus[MAX_GPUS];
};

/* machine.c. Numbered files live in these two folders. */
#define PROCESS_FILES "processes"
#define BUFFER_FILES "buffers"

int machine_open(struct machine *machine, const char *folder);
void machine_close(struct machine *machine);
void machine_follow_switches(struct machine *machine);
bool machine_is_kfd_locked(const struct machine *machine);
int machine_create_file(const struct machine *machine, const char *folder, u64 number, u64 bytes);
int machine_open_file(const struct machine *machine, const char *folder, u64 number, int flags);
void machine_remove_file(const struct machine *machine, const char *folder, u64 number);
int machine_find_gpu(const struct machine *machine, u32 gpu_id);

/* books.c. An owner names one process for good: its slot, and which use of that slot it is. */
#define OWNER_SLOT(owner) ((owner) % MAX_PROCESSES)
#define PASID(slot) (0x8000 + (slot)) /* by which tools match a process in KFD and in DRM */

u32 books_claim_slot(struct books *books);
void books_publish_slot(struct books *books, u32 slot);
u32 books_slot_owner(const struct books *books, u32 slot);
bool books_owner_alive(const struct books *books, u32 owner);
u32 books_slot_extent(const struct books *books);
u32 books_visible_pid(const struct machine *machine, u32 slot, u64 own_namespace);
u64 books_vram_bytes(const struct machine *machine, u32 gpu);
u64 books_card_bytes(const struct machine *machine, const char *pci_address);
u64 books_available_bytes(const struct machine *machine, u32 gpu);
bool books_charge(const struct machine *machine, u32 slot, u32 gpu, u64 bytes);
bool books_migrate_in(const struct machine *machine, u32 slot, u32 gpu, u64 bytes);
void books_migrate_out(const struct machine *machine, u32 slot, u32 gpu, u64 bytes);
u64 books_process_bytes(const struct books *books, u32 slot, u32 gpu);
u64 pid_namespace(void);

/* shared.c */
int shared_create(const struct machine *machine, u32 owner, const struct buffer *buffer);
int shared_open(const struct machine *machine, u32 index, int flags);
int shared_find(const struct machine *machine, int fd);
struct ipc_token shared_token(const struct machine *machine, u32 index);
int shared_hold(const struct machine *machine, struct ipc_token token, u32 owner);
void shared_release(const struct machine *machine, u32 index, u32 owner);
u64 shared_unpaid_bytes(const struct machine *machine, u32 gpu);

/* running.c */
struct running *running_publish(const struct machine *machine, u32 gpu, struct running *record,
                                const struct running *contents);
void running_withdraw(struct running *record);
void running_add_demand(const struct machine *machine, u32 gpu, const struct running *own, u64 now,
                        float demand[MAX_CUS]);
u32 running_occupied_cus(const struct machine *machine, u32 gpu, u32 owner);

/* sensors.c. They belong to the card, so its partitions share them. */
struct sensors {
    u32 busy_percent, celsius, watts, engine_mhz, memory_mhz;
};

#define METRICS_BYTES 120

struct sensors sensors_read(const struct machine *machine, const char *pci_address);
size_t sensors_write_metrics(const struct machine *machine, const char *pci_address, char contents[METRICS_BYTES]);

/* sysfs.c and sysfs_processes.c */
int sysfs_open_live_file(const struct machine *machine, const char *path, int flags);
int sysfs_refresh_processes(const struct machine *machine, u32 only_pid);
int sysfs_refresh(const struct machine *machine);

#endif
