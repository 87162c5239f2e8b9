/* Tells the driver hooks which HIP or HSA call a thread is inside. The shim has no thread-local storage, as any would
 * come out of the little that the loader leaves to the host. */
#ifndef VGPU_MARKS_H
#define VGPU_MARKS_H

#include "sys.h"

enum { MARK_COUNT = 512 };

enum mark_reason {
    MARK_ALLOCATING = 1,  /* for the application */
    MARK_VRAM_ONLY = 2,   /* and a refusal must not send it to host memory instead */
    MARK_ASKING_FREE = 4, /* so the driver's figure is wanted as it is */
};

/* What the limit refused. It is reported only if the call fails: ROCr empties its caches and tries again. */
struct refusal {
    struct gpu *gpu;
    uint64_t request_bytes;
    uint32_t depth; /* of the slice that had no room */
};

struct mark {
    uintptr_t thread;
    unsigned reasons;
    struct refusal refusal;
} __attribute__((aligned(64)));

struct mark_scope {
    struct mark *mark; /* NULL if there was no room, and the thread passes for the runtime's own */
    unsigned outer_reasons;
};

/* Scopes nest. */
struct mark_scope mark_enter(enum mark_reason reason);
void mark_leave(struct mark_scope scope);

/* This thread's mark, if it has one for this reason. */
struct mark *mark_for(enum mark_reason reason);

#endif
