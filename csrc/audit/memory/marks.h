/* Tells the driver hooks which HIP or HSA call a thread is inside. The shim has no thread-local storage, as any would
 * come out of the little that the loader leaves to the host. */
#ifndef VGPU_MARKS_H
#define VGPU_MARKS_H

#include "grant/process.h"

/* The first thread to come to a home keeps it for good, so that its later calls need no atomic instruction. libc gives
 * a new thread the address, and so the home, of one that has ended. A thread whose home is taken borrows one of the
 * other marks, for one call. */
enum { MARK_HOME_COUNT = MARK_COUNT / 2 };

struct mark_scope {
    struct mark *mark; /* NULL if there was no room, and the thread passes for the runtime's own */
    unsigned outer_reasons;
};

/* The slow halves of what follows, for a thread that has no home. Each may return NULL. */
struct mark *mark_find_borrowed(uintptr_t thread);
struct mark *mark_find_or_take(uintptr_t thread);

static inline uintptr_t this_thread(void)
{
    uintptr_t control_block;
    __asm__("mov %%fs:0, %0" : "=r"(control_block));
    return control_block;
}

static inline uint32_t mark_hash(uintptr_t thread)
{
    return (uint32_t)(thread * UINT64_C(0x9e3779b97f4a7c15) >> 40);
}

static inline struct mark *mark_home(uintptr_t thread)
{
    return &process.marks[mark_hash(thread) % MARK_HOME_COUNT];
}

static inline bool mark_is_of(const struct mark *mark, uintptr_t thread)
{
    return __atomic_load_n(&mark->thread, __ATOMIC_RELAXED) == thread;
}

/* Scopes nest. */
static inline struct mark_scope mark_enter(enum mark_reason reason)
{
    uintptr_t thread = this_thread();
    struct mark *mark = mark_home(thread);
    if (!mark_is_of(mark, thread) && !(mark = mark_find_or_take(thread)))
        return (struct mark_scope){0};
    struct mark_scope scope = {mark, mark->reasons};
    mark->reasons |= reason;
    return scope;
}

static inline void mark_leave(struct mark_scope scope)
{
    if (!scope.mark)
        return;
    scope.mark->reasons = scope.outer_reasons;
    if (scope.outer_reasons)
        return;
    scope.mark->refusal.gpu = NULL;
    if (scope.mark >= process.marks + MARK_HOME_COUNT)
        __atomic_store_n(&scope.mark->thread, 0, __ATOMIC_RELEASE);
}

/* This thread's mark, if it has one for this reason. */
static inline struct mark *mark_for(enum mark_reason reason)
{
    uintptr_t thread = this_thread();
    struct mark *mark = mark_is_of(mark_home(thread), thread) ? mark_home(thread) : mark_find_borrowed(thread);
    return mark && mark->reasons & reason ? mark : NULL;
}

/* Whether this thread has a home, marked for this reason alone. It calls nothing, so its caller needs no frame. */
static inline bool mark_at_home_is(enum mark_reason reason)
{
    uintptr_t thread = this_thread();
    return mark_is_of(mark_home(thread), thread) && mark_home(thread)->reasons == reason;
}

#endif
