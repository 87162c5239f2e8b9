/* Threads of several tenants fight over one ledger, for the sanitizers to watch. Prints grants and refusals. */
#include <assert.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "holdings.h"
#include "ledger.h"
#include "ledger_read.h"

enum { LEDGER_ID = 7, GPU_ID = 1234, TENANTS = 2, THREADS = 6, STEPS = 20000 };
#define CEILING_BYTES (64 * MIB)

static struct vgpu_tenant tenants[TENANTS];
static struct vgpu_column *columns[TENANTS];
/* Relaxed, so that keeping these books orders nothing that would hide a race from TSan. */
static uint64_t held_bytes, grants, refusals;

static void join(const char *path, int index)
{
    assert(vgpu_ledger_open(&tenants[index], path, LEDGER_ID) == 0);
    assert(vgpu_ledger_join(&tenants[index]) == 0);
    assert(vgpu_ledger_claim(&tenants[index], GPU_ID, &columns[index]) == 0);
}

static void *churn(void *argument)
{
    unsigned seed = (unsigned)(uintptr_t)argument;
    struct vgpu_tenant *tenant = &tenants[seed % TENANTS];
    struct vgpu_column *column = columns[seed % TENANTS];
    uint64_t blocks[4] = {0};
    for (int step = 0; step < STEPS + 4; step++) {
        uint64_t *block = &blocks[step % 4], bytes = (1 + (unsigned)rand_r(&seed) % 24) * MIB;
        __atomic_fetch_sub(&held_bytes, *block, __ATOMIC_RELAXED);
        assert(vgpu_ledger_change(tenant, column, VGPU_USED, -(int64_t)*block));
        *block = 0;
        if (step >= STEPS)
            continue;
        uint64_t used_bytes = vgpu_ledger_reserve(tenant, column, VGPU_USED, bytes, CEILING_BYTES);
        __atomic_fetch_add(used_bytes ? &grants : &refusals, 1, __ATOMIC_RELAXED);
        if (used_bytes) {
            *block = bytes;
            assert(__atomic_add_fetch(&held_bytes, bytes, __ATOMIC_RELAXED) <= CEILING_BYTES);
            vgpu_ledger_note_use(tenant, column, used_bytes);
        } else {
            vgpu_ledger_reap(tenant, column);
            vgpu_ledger_note_refusal(tenant, column, (struct vgpu_refusal){.at_ns = 1, .request_bytes = bytes});
        }
    }
    return NULL;
}

static void *import_and_close(void *key)
{
    for (int step = 0; step < 10 * STEPS; step++) {
        assert(vgpu_holdings_add(&tenants[1], columns[1], (uintptr_t)key, 8 * MIB, false) == 0);
        vgpu_holdings_remove(&tenants[1], columns[1], (uintptr_t)key);
    }
    return NULL;
}

/* A buffer that one process keeps must never drop out of the sum while another's holding comes and goes before it. */
static void check_a_shared_buffer_stays_counted(void)
{
    const uintptr_t key = 99;
    pthread_t importer;
    assert(vgpu_holdings_add(&tenants[1], columns[1], key, 8 * MIB, false) == 0);
    assert(vgpu_holdings_add(&tenants[0], columns[0], key, 8 * MIB, false) == 0);
    vgpu_holdings_remove(&tenants[1], columns[1], key);
    assert(pthread_create(&importer, NULL, import_and_close, (void *)key) == 0);
    for (int step = 0; step < 300; step++)
        assert(vgpu_ledger_sum(&tenants[0], columns[0], VGPU_USED) >= 8 * MIB);
    pthread_join(importer, NULL);
    assert(vgpu_ledger_sum(&tenants[0], columns[0], VGPU_USED) == 8 * MIB);
    vgpu_holdings_remove(&tenants[0], columns[0], key);
    assert(!vgpu_column_has_imports(columns[0]));
}

int main(int argc, char **argv)
{
    assert(argc == 2);
    int fd = open(argv[1], O_RDWR | O_CREAT | O_EXCL, 0600);
    assert(vgpu_ledger_create(fd, LEDGER_ID) == 0);
    for (int i = 0; i < TENANTS; i++)
        join(argv[1], i);

    /* A process dies with the whole slice, for the threads to reap. */
    if (fork() == 0) {
        join(argv[1], 0);
        _exit(!vgpu_ledger_reserve(&tenants[0], columns[0], VGPU_USED, CEILING_BYTES, CEILING_BYTES));
    }
    int status;
    assert(wait(&status) > 0 && status == 0);

    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++)
        assert(pthread_create(&threads[i], NULL, churn, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);

    check_a_shared_buffer_stays_counted();

    static struct vgpu_column column;
    assert(vgpu_ledger_sum(&tenants[0], columns[0], VGPU_USED) == 0);
    assert(vgpu_ledger_read_column(fd, 0, TENANTS, &column) == 0);
    assert(column.totals.refusal_count == refusals && column.totals.peak_bytes <= CEILING_BYTES);
    printf("%lu %lu\n", grants, refusals);
    return 0;
}
