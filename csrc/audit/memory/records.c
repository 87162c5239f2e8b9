#include "records.h"

#include "grant/process.h"

enum { FIRST_CAPACITY = 64 };

static uint64_t hash_of(struct record_key key)
{
    uint64_t hash =
        (key.id ^ (uint64_t)(uint32_t)key.fd << 24 ^ (uint64_t)key.space << 56) * UINT64_C(0x9e3779b97f4a7c15);
    return (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
}

static struct record_shard *lock_shard(struct record_key key)
{
    struct record_shard *shard = &process.shards[(hash_of(key) >> 60) % RECORD_SHARDS];
    mutex_lock(&shard->lock);
    return shard;
}

static uint32_t home_of(const struct record_shard *shard, struct record_key key)
{
    return (uint32_t)(hash_of(key) >> 28) & (shard->capacity - 1);
}

/* Where the key is, or else where it would go. There is always an empty place. */
static struct record *place_of(const struct record_shard *shard, struct record_key key)
{
    for (uint32_t i = home_of(shard, key);; i = (i + 1) & (shard->capacity - 1)) {
        const struct record_key *found = &shard->records[i].key;
        if (!found->space || (found->id == key.id && found->fd == key.fd && found->space == key.space))
            return &shard->records[i];
    }
}

static bool grow(struct record_shard *shard)
{
    struct record *old = shard->records;
    uint32_t old_capacity = shard->capacity, capacity = old_capacity ? 2 * old_capacity : FIRST_CAPACITY;
    struct record *records = sys_map_zeros(capacity * sizeof *records);
    if (!records)
        return false;
    sys_advise(records, capacity * sizeof *records, ADVISE_DONT_FORK);
    shard->records = records;
    shard->capacity = capacity;
    for (uint32_t i = 0; i < old_capacity; i++)
        if (old[i].key.space)
            *place_of(shard, old[i].key) = old[i];
    if (old)
        sys_unmap(old, old_capacity * sizeof *old);
    return true;
}

bool records_put(const struct record *record, struct record *replaced)
{
    struct record_shard *shard = lock_shard(record->key);
    bool has_room = shard->count < shard->capacity - shard->capacity / 4 || grow(shard);
    replaced->key.space = RECORD_NONE;
    if (has_room) {
        struct record *place = place_of(shard, record->key);
        *replaced = *place;
        shard->count += !place->key.space;
        *place = *record;
    }
    mutex_unlock(&shard->lock);
    return has_room;
}

/* Moves later records back over the gap, so that no search ends early and no tombstone is needed. */
static void remove_at(struct record_shard *shard, uint32_t gap)
{
    uint32_t last = shard->capacity - 1;
    for (uint32_t i = (gap + 1) & last; shard->records[i].key.space; i = (i + 1) & last) {
        if (((i - home_of(shard, shard->records[i].key)) & last) >= ((i - gap) & last)) {
            shard->records[gap] = shard->records[i];
            gap = i;
        }
    }
    shard->records[gap].key.space = RECORD_NONE;
    shard->count--;
}

static bool look_up(struct record_key key, struct record *record, bool remove)
{
    struct record_shard *shard = lock_shard(key);
    const struct record *place = shard->count ? place_of(shard, key) : NULL;
    bool found = place && place->key.space;
    if (found)
        *record = *place;
    if (found && remove)
        remove_at(shard, (uint32_t)(place - shard->records));
    mutex_unlock(&shard->lock);
    return found;
}

bool records_get(struct record_key key, struct record *record)
{
    return look_up(key, record, false);
}

bool records_take(struct record_key key, struct record *record)
{
    return look_up(key, record, true);
}

void records_sweep(enum record_space space, bool (*visit)(const struct record *record, void *context), void *context)
{
    for (struct record_shard *shard = process.shards; shard < process.shards + RECORD_SHARDS; shard++) {
        mutex_lock(&shard->lock);
        for (uint32_t i = 0; i < shard->capacity; i++)
            while (shard->records[i].key.space == space && visit(&shard->records[i], context))
                remove_at(shard, i);
        mutex_unlock(&shard->lock);
    }
}
