/* The launches that are running on each GPU of a machine with a clock.
 *
 * Only its process writes a record. A reader may meet one half written, which misjudges one step at most.
 */
#include "books.h"

static u32 extent_of(const struct books *books, u32 gpu)
{
    return (u32)smaller(LOAD(&books->gpus[gpu].running_extent), MAX_RUNNING);
}

/* A stopped process cannot withdraw its record, so that also lapses by itself. */
static bool is_current(const struct books *books, const struct running *record, u64 now)
{
    return books_owner_alive(books, LOAD(&record->owner)) && now < LOAD(&record->until_ns);
}

static struct running *claim(struct books *books, u32 gpu, u32 owner)
{
    for (u32 index = 0; index < MAX_RUNNING; index++) {
        struct running *record = &books->running[gpu][index];
        u32 last_owner = LOAD(&record->owner);
        if (!books_owner_alive(books, last_owner) && SWAP_IF(&record->owner, &last_owner, owner)) {
            raise_to(&books->gpus[gpu].running_extent, index + 1);
            return record;
        }
    }
    return NULL;
}

/* Writes into `record`, or with NULL into a free one, and returns it. With none free, the launch slows nobody. */
struct running *running_publish(const struct machine *machine, u32 gpu, struct running *record,
                                const struct running *contents)
{
    record = record ? record : claim(machine->books, gpu, contents->owner);
    if (record) {
        *record = *contents;
    }
    return record;
}

void running_withdraw(struct running *record)
{
    if (record) {
        STORE(&record->until_ns, 0);
        STORE(&record->owner, 0);
    }
}

/* Adds to each CU's entry what all launches but `own` want of it. */
void running_add_demand(const struct machine *machine, u32 gpu, const struct running *own, u64 now,
                        float demand[MAX_CUS])
{
    u32 cus = (u32)smaller(machine->gpus[gpu].cus, MAX_CUS);
    for (u32 index = 0; index < extent_of(machine->books, gpu); index++) {
        const struct running *record = &machine->books->running[gpu][index];
        if (record != own && is_current(machine->books, record, now)) {
            for (u32 cu = 0; cu < cus; cu++) {
                demand[cu] += has_cu(record->cus, cu) ? record->demand : 0;
            }
        }
    }
}

/* KFD's cu_occupancy: how many CUs the waves of one process would fill. */
u32 running_occupied_cus(const struct machine *machine, u32 gpu, u32 owner)
{
    u64 waves = 0, now = now_ns();
    for (u32 index = 0; index < extent_of(machine->books, gpu); index++) {
        const struct running *record = &machine->books->running[gpu][index];
        waves += LOAD(&record->owner) == owner && is_current(machine->books, record, now) ? record->waves : 0;
    }
    return (u32)((waves + WAVES_PER_CU - 1) / WAVES_PER_CU);
}
