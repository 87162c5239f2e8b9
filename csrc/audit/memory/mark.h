/* What the shim knows of one thread. See marks.h. */
#ifndef VGPU_MARK_H
#define VGPU_MARK_H

#include "sys.h"

struct library;

enum { MARK_COUNT = 1024 };

enum mark_reason {
    MARK_ALLOCATING = 1,  /* for the application */
    MARK_VRAM_ONLY = 2,   /* and a refusal must not send it to host memory instead */
    MARK_ASKING_FREE = 4, /* so the driver's figure is wanted as it is */
};

/* Why a slice had no room. */
enum shortage {
    SHORTAGE_NONE,
    SHORTAGE_AT_LIMIT, /* or at its ceiling */
    SHORTAGE_NO_AGENT, /* these five would have needed a loan */
    SHORTAGE_CANNOT_ASK,
    SHORTAGE_NO_ANSWER,
    SHORTAGE_NOTHING_TO_LEND,
    SHORTAGE_RECALLED,
    SHORTAGE_NOT_RETURNED, /* these two, memory that the slice has lent */
    SHORTAGE_LENT_WITH_NO_AGENT,
};

/* What a limit or the card refused. It is reported only if the call fails: ROCr empties its caches and tries again. */
struct refusal {
    struct gpu *gpu;
    uint64_t request_bytes;
    uint32_t depth; /* of the slice that had no room */
    enum shortage shortage;
    const struct library *card_asker; /* not NULL: the slices had room, and the driver refused this library */
};

struct mark {
    uintptr_t thread;
    unsigned reasons;
    struct refusal refusal;
} __attribute__((aligned(64)));

static inline bool mark_met_a_limit(const struct mark *mark)
{
    return mark && mark->refusal.gpu && !mark->refusal.card_asker;
}

#endif
