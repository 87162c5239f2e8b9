#include "marks.h"

#include "grant/process.h"

/* A thread's mark is in one of this many places after its hash. */
enum { WINDOW = 8 };

static uintptr_t this_thread(void)
{
    uintptr_t control_block;
    __asm__("mov %%fs:0, %0" : "=r"(control_block));
    return control_block;
}

static struct mark *window_of(uintptr_t thread)
{
    return &process.marks[(thread * UINT64_C(0x9e3779b97f4a7c15) >> 32) % (MARK_COUNT - WINDOW + 1)];
}

static struct mark *find(uintptr_t thread)
{
    for (struct mark *mark = window_of(thread), *end = mark + WINDOW; mark < end; mark++)
        if (__atomic_load_n(&mark->thread, __ATOMIC_RELAXED) == thread)
            return mark;
    return NULL;
}

static struct mark *claim(uintptr_t thread)
{
    for (struct mark *mark = window_of(thread), *end = mark + WINDOW; mark < end; mark++) {
        uintptr_t nobody = 0;
        if (__atomic_compare_exchange_n(&mark->thread, &nobody, thread, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
            return mark;
    }
    return NULL;
}

struct mark_scope mark_enter(enum mark_reason reason)
{
    uintptr_t thread = this_thread();
    struct mark *mark = find(thread);
    if (!mark && !(mark = claim(thread)))
        return (struct mark_scope){0};
    struct mark_scope scope = {mark, mark->reasons};
    mark->reasons |= reason;
    return scope;
}

void mark_leave(struct mark_scope scope)
{
    if (!scope.mark)
        return;
    scope.mark->reasons = scope.outer_reasons;
    if (scope.outer_reasons)
        return;
    scope.mark->refusal.gpu = NULL;
    __atomic_store_n(&scope.mark->thread, 0, __ATOMIC_RELEASE);
}

struct mark *mark_for(enum mark_reason reason)
{
    struct mark *mark = find(this_thread());
    return mark && mark->reasons & reason ? mark : NULL;
}
