/* The engine, which completes the packets of a process's queues. It runs no GPU code. */
#ifndef VGPU_SIM_ENGINE_H
#define VGPU_SIM_ENGINE_H

#include "books.h"

#define MAX_QUEUES 1024 /* in one process, as in the kernel */

/* What the clock knows of a queue, which runs one launch at a time. */
struct launch {
    u32 mask[CU_MASK_WORDS];
    bool is_paused;
    u32 waves_per_group;
    u64 workgroups;
    double left_cu_ns, speed; /* the speed is in CUs */
    u64 at_ns;                /* the moment up to which it has been moved on */
    u64 due_ns;               /* of its next step; 0 if there is no launch to complete */
    u64 stall_left_ns, seen_stalls_ns;
    u64 waiting_until; /* the packets before this one were written while it still ran */
    struct stalls own_stalls;
    struct running *running;
};

/* What is left to do for a packet once its work is done. */
struct ending {
    struct signal *signal;
    u64 start_ns;
    bool used_scratch;
};

struct queue {
    bool exists;
    bool enabled;
    bool busy;             /* a worker is serving it */
    bool awaiting_runtime; /* stopped until the runtime has dealt with its scratch memory */
    u32 type, gpu;
    u8 *ring;
    u64 ring_bytes;
    u64 created_ring, created_ring_bytes;
    u64 *read_pointer, *write_pointer;
    struct queue_record *record;
    struct work *work; /* in the books, beside the mask that is in force */
    struct launch launch;
    struct ending ending;
};

/* engine.c. Its lock guards the queues, but for what the worker of a busy queue does with it. */
struct engine {
    pthread_mutex_t lock;
    struct queue queues[MAX_QUEUES];
    u32 queue_extent;
};

struct engine *engine_reset(void);
bool engine_add_worker(void);
void engine_wait_for(const struct queue *queue);
void engine_wake(void);
void engine_expect_long_work(void);

/* aql.c and sdma.c. Each completes the next packet, or returns false if that has to wait. */
bool aql_step(struct queue *queue);
bool sdma_step(struct queue *queue);

/* clock.c */
void clock_reset(void);
u64 clock_start(struct queue *queue, u64 workgroups, u64 group_items);
u64 clock_step(struct queue *queue);
void clock_note_wait(struct queue *queue);
void clock_change(struct queue *queue, const u32 *mask, struct work *work, bool is_paused);
u64 clock_stall(struct queue *queue);

static inline bool has_launch(const struct queue *queue)
{
    return LOAD(&queue->launch.due_ns) != 0;
}

/* kernels.c */
#define MAX_ARGUMENTS 16

enum kernel_kind { KERNEL_APPLICATION, KERNEL_HIP_BLIT, KERNEL_WITHOUT_ELF };

struct kernel {
    enum kernel_kind kind;
    bool wave32;
    char blit_name[40]; /* what follows HIP's prefix */
    u32 argument_count;
    struct {
        u32 offset, bytes;
    } arguments[MAX_ARGUMENTS];
};

void kernels_reset(void);
struct kernel kernel_at(u64 descriptor);

/* metadata.c */
void read_argument_list(const u8 *metadata, u64 bytes, const char *symbol, struct kernel *kernel);

/* blits.c */
enum blit_result { BLIT_DONE, BLIT_WAITING, BLIT_UNKNOWN };

enum blit_result run_hip_blit(const struct kernel *kernel, const u8 *arguments);
enum blit_result run_rocr_blit(const u8 *arguments, u32 work_items);

/* transfer.c. Addresses are the GPU's. */
struct box_side {
    u64 address, row_bytes, slice_bytes;
};

void transfer_copy(u64 to, u64 from, u64 bytes);
void transfer_box(struct box_side to, struct box_side from, u64 width_bytes, u64 rows, u64 slices);
void transfer_fill(u64 to, u64 bytes, const void *pattern, u64 pattern_bytes);

#endif
