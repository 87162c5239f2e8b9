#include "marks.h"

/* A borrowed mark is in one of this many places after the thread's hash. */
enum { WINDOW = 8 };

static struct mark *window_of(uintptr_t thread)
{
    return &process.marks[MARK_HOME_COUNT + mark_hash(thread) % (MARK_COUNT - MARK_HOME_COUNT - WINDOW + 1)];
}

static bool take(struct mark *mark, uintptr_t thread)
{
    uintptr_t nobody = 0;
    return mark_is_of(mark, nobody) &&
           __atomic_compare_exchange_n(&mark->thread, &nobody, thread, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);
}

struct mark *mark_find_borrowed(uintptr_t thread)
{
    for (struct mark *mark = window_of(thread), *end = mark + WINDOW; mark < end; mark++)
        if (mark_is_of(mark, thread))
            return mark;
    return NULL;
}

struct mark *mark_find_or_take(uintptr_t thread)
{
    struct mark *found = take(mark_home(thread), thread) ? mark_home(thread) : mark_find_borrowed(thread);
    for (struct mark *mark = window_of(thread), *end = mark + WINDOW; !found && mark < end; mark++)
        found = take(mark, thread) ? mark : NULL;
    return found;
}
