/* A lock between the threads of one process, which die together. Zero is unlocked. */
#ifndef VGPU_MUTEX_H
#define VGPU_MUTEX_H

#include "sys.h"

enum { MUTEX_FREE, MUTEX_HELD, MUTEX_CONTENDED };
enum { FUTEX_WAIT_IN_PROCESS = 128, FUTEX_WAKE_IN_PROCESS = 129 };

struct mutex {
    int state;
};

static inline void mutex_lock(struct mutex *mutex)
{
    for (int spins = 0; spins < 50; spins++) {
        int expected = MUTEX_FREE;
        if (__atomic_compare_exchange_n(&mutex->state, &expected, MUTEX_HELD, false, __ATOMIC_ACQUIRE,
                                        __ATOMIC_RELAXED))
            return;
        __builtin_ia32_pause();
    }
    while (__atomic_exchange_n(&mutex->state, MUTEX_CONTENDED, __ATOMIC_ACQUIRE) != MUTEX_FREE)
        sys_call(NR_FUTEX, (long)&mutex->state, FUTEX_WAIT_IN_PROCESS, MUTEX_CONTENDED, 0);
}

static inline void mutex_unlock(struct mutex *mutex)
{
    if (__atomic_exchange_n(&mutex->state, MUTEX_FREE, __ATOMIC_RELEASE) == MUTEX_CONTENDED)
        sys_call(NR_FUTEX, (long)&mutex->state, FUTEX_WAKE_IN_PROCESS, 1, 0);
}

#endif
