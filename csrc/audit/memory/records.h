/* What this process holds of the driver's: a hash table that any thread may use. */
#ifndef VGPU_RECORDS_H
#define VGPU_RECORDS_H

#include "mutex.h"

enum { RECORD_SHARDS = 16 };

enum record_space {
    RECORD_NONE,
    RECORD_KFD_HANDLE,
    RECORD_GEM_HANDLE,
    RECORD_SHARED_BUFFER, /* by its first shared_name */
    RECORD_MANAGED,       /* these three by their address */
    RECORD_SAVE_AREA,
    RECORD_PREFETCH,
};

/* Handles are unique only for one descriptor. Other spaces leave `fd` 0. */
struct record_key {
    uint64_t id;
    int32_t fd;
    uint32_t space;
};

enum owner {
    OWNER_APPLICATION,
    OWNER_RUNTIME,
    OWNER_SAVE_AREA, /* counted as the runtime's */
    OWNER_MANAGED,   /* also ordinary memory that was prefetched */
    OWNER_PINNED,    /* these two are host memory, which is only reported */
    OWNER_SPILLED,
    OWNER_IMPORTED, /* in no counter: see holdings.h */
};

struct charge {
    uint64_t bytes;
    uint8_t gpu_index; /* in process.gpus */
    uint8_t owner;
    uint8_t overdrawn_depths; /* a bit for each slice */
};

struct record {
    struct record_key key;
    struct charge charge;
    union {
        uint64_t shared_id; /* a handle: if not 0, the charge is in that shared buffer's record */
        struct {
            uint32_t handle_count;
            int32_t dmabuf_fd; /* the last one seen, or -1 */
            uint64_t other_id; /* if it was exported both as a dma-buf and by a token */
        };                     /* a shared buffer */
    };
};

struct record_shard {
    struct mutex lock;
    uint32_t count, capacity;
    struct record *records;
} __attribute__((aligned(64)));

/* Stores a record. One with the same key goes to `replaced`, whose space is otherwise RECORD_NONE. False if memory
 * has run out. */
bool records_put(const struct record *record, struct record *replaced);
bool records_get(struct record_key key, struct record *record);
bool records_take(struct record_key key, struct record *record);

/* Removes the records of a space for which `visit` returns true. It must not call back into the table. */
void records_sweep(enum record_space space, bool (*visit)(const struct record *record, void *context), void *context);

#endif
