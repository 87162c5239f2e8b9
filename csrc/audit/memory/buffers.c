#include "buffers.h"

#include "grant/slices.h"
#include "holdings.h"
#include "log.h"
#include "refusals.h"

#define TOKEN_BIT (UINT64_C(1) << 63)

static uint64_t mix(uint64_t first, uint64_t second)
{
    uint64_t hash = first * UINT64_C(0x9e3779b97f4a7c15);
    hash = ((hash ^ hash >> 32) + second) * UINT64_C(0xd6e8feb86659fd93);
    return hash ^ hash >> 32;
}

/* Before Linux 6.0 the inode numbers of dma-bufs can wrap around, so the size is part of the name. */
struct shared_name buffers_name_of_dmabuf(int dmabuf_fd)
{
    struct sys_stat status;
    bool is_open = sys_fstat(dmabuf_fd, &status) == 0;
    return (struct shared_name){is_open ? mix(status.inode, status.size_bytes) & ~TOKEN_BIT : 0, dmabuf_fd};
}

struct shared_name buffers_name_of_token(const uint64_t token[2])
{
    return (struct shared_name){mix(token[0], token[1]) | TOKEN_BIT, -1};
}

static struct record_key shared_key(uint64_t id)
{
    return (struct record_key){.id = id, .space = RECORD_SHARED_BUFFER};
}

/* If the table cannot grow, the record is lost and its charge stays until the process ends. */
static void store(const struct record *record)
{
    struct record replaced;
    records_put(record, &replaced);
}

static void hold(const struct gpu *gpu, size_t depth, uint64_t id, uint64_t bytes, bool is_maker)
{
    int result = vgpu_holdings_add(&process.tenants[depth], gpu->shares[depth].column, id, bytes, is_maker);
    if (result == 0 || process.has_warned_of_sharing)
        return;
    process.has_warned_of_sharing = true;
    log_line(LOG_WARNING, "a shared buffer will not be charged once its maker has let go: cannot list it in %q: %s",
             slices.list[depth].ledger_path,
             result == VGPU_ERROR_BUSY ? "too many are shared (share fewer, larger ones)" : vgpu_error_text(result));
}

static void let_go(const struct gpu *gpu, uint64_t id)
{
    for (size_t depth = 0; depth < slices.count; depth++)
        vgpu_holdings_remove(&process.tenants[depth], gpu->shares[depth].column, id);
}

static bool is_kept_by_descriptor(const struct record *shared)
{
    uint64_t id = shared->dmabuf_fd < 0 ? 0 : buffers_name_of_dmabuf(shared->dmabuf_fd).id;
    return id && (id == shared->key.id || id == shared->other_id);
}

static bool is_in_vram(const struct charge *charge)
{
    return charge->owner != OWNER_PINNED && charge->owner != OWNER_SPILLED;
}

static void end_shared(const struct record *shared)
{
    const struct gpu *gpu = &process.gpus[shared->charge.gpu_index];
    if (is_in_vram(&shared->charge))
        let_go(gpu, shared->key.id);
    if (is_in_vram(&shared->charge) && shared->other_id)
        let_go(gpu, shared->other_id);
    if (shared->charge.owner != OWNER_IMPORTED)
        budget_refund(&shared->charge);
}

static void release_shared(uint64_t id)
{
    struct record shared;
    mutex_lock(&process.sharing_lock);
    if (records_take(shared_key(id), &shared)) {
        if (--shared.handle_count || is_kept_by_descriptor(&shared)) {
            __atomic_fetch_add(&process.lingering_count, !shared.handle_count, __ATOMIC_RELAXED);
            store(&shared);
        } else {
            end_shared(&shared);
        }
    }
    mutex_unlock(&process.sharing_lock);
}

static void release(const struct record *handle)
{
    if (handle->shared_id)
        release_shared(handle->shared_id);
    else
        budget_refund(&handle->charge);
}

void buffers_created(struct record_key handle, const struct charge *charge)
{
    struct record replaced;
    records_put(&(struct record){.key = handle, .charge = *charge}, &replaced);
    /* The driver gave out a handle that we thought live: its descriptor was closed, and the number used again. */
    if (replaced.key.space)
        release(&replaced);
}

void buffers_closed(const struct record *record, bool succeeded)
{
    if (succeeded)
        release(record);
    else
        store(record);
}

static void hold_as_maker(const struct charge *charge, uint64_t id)
{
    for (size_t depth = 0; depth < slices.count && is_in_vram(charge) && charge->owner != OWNER_IMPORTED; depth++)
        hold(&process.gpus[charge->gpu_index], depth, id, charge->bytes, true);
}

void buffers_exported(struct record_key handle, struct shared_name name)
{
    struct record record, shared;
    mutex_lock(&process.sharing_lock);
    if (name.id && records_get(handle, &record)) {
        if (!record.shared_id)
            record.shared_id = name.id;
        if (!records_get(shared_key(record.shared_id), &shared)) {
            shared = (struct record){
                .key = shared_key(record.shared_id), .charge = record.charge, .handle_count = 1, .dmabuf_fd = -1};
            hold_as_maker(&shared.charge, shared.key.id);
        }
        if (name.id != shared.key.id && !shared.other_id)
            hold_as_maker(&shared.charge, shared.other_id = name.id);
        if (name.dmabuf_fd >= 0)
            shared.dmabuf_fd = name.dmabuf_fd;
        store(&shared);
        store(&record);
    }
    mutex_unlock(&process.sharing_lock);
}

/* A buffer that nobody lists was kept by a descriptor alone, and so uncharged. It has to fit as a new one would. */
static enum import_verdict hold_as_importer(struct gpu *gpu, uint64_t id)
{
    enum import_verdict verdict = IMPORT_FOREIGN;
    for (uint32_t depth = 0; depth < slices.count; depth++) {
        bool is_held;
        uint64_t bytes = vgpu_holdings_find(&process.tenants[depth], gpu->shares[depth].column, id, &is_held);
        if (!bytes)
            continue;
        hold(gpu, depth, id, bytes, false);
        enum shortage shortage = is_held ? SHORTAGE_NONE : budget_admit(gpu, depth);
        if (shortage) {
            let_go(gpu, id);
            refusals_report(
                &(struct refusal){.gpu = gpu, .request_bytes = bytes, .depth = depth, .shortage = shortage});
            return IMPORT_REFUSED;
        }
        verdict = IMPORT_HELD;
    }
    return verdict;
}

/* The import counts as a handle from here on, so that the buffer stays charged if its maker lets go meanwhile. */
enum import_verdict buffers_importing(struct shared_name name)
{
    enum import_verdict verdict = IMPORT_FOREIGN;
    struct record shared;
    mutex_lock(&process.sharing_lock);
    if (records_get(shared_key(name.id), &shared)) {
        __atomic_fetch_sub(&process.lingering_count, !shared.handle_count, __ATOMIC_RELAXED);
        verdict = IMPORT_HELD;
    }
    for (uint32_t i = 0; i < process.gpu_count && name.id && verdict == IMPORT_FOREIGN; i++) {
        if (process.gpus[i].is_granted)
            verdict = hold_as_importer(&process.gpus[i], name.id);
        shared = (struct record){.key = shared_key(name.id),
                                 .charge = {.gpu_index = (uint8_t)i, .owner = OWNER_IMPORTED},
                                 .dmabuf_fd = name.dmabuf_fd};
    }
    if (verdict == IMPORT_HELD) {
        shared.handle_count++;
        store(&shared);
    }
    mutex_unlock(&process.sharing_lock);
    return verdict;
}

void buffers_imported(const struct record_key *handle, struct shared_name name)
{
    struct record replaced = {.key.space = RECORD_SHARED_BUFFER, .shared_id = name.id};
    if (handle)
        records_put(&(struct record){.key = *handle, .shared_id = name.id}, &replaced);
    /* Also when DRM answers a second import with the same handle: one close ends both. */
    if (replaced.key.space)
        release(&replaced);
}

static bool end_if_gone(const struct record *shared, UNUSED void *context)
{
    if (shared->handle_count || is_kept_by_descriptor(shared))
        return false;
    __atomic_fetch_sub(&process.lingering_count, 1, __ATOMIC_RELAXED);
    end_shared(shared);
    return true;
}

void buffers_settle(void)
{
    if (!__atomic_load_n(&process.lingering_count, __ATOMIC_RELAXED))
        return;
    mutex_lock(&process.sharing_lock);
    records_sweep(RECORD_SHARED_BUFFER, end_if_gone, NULL);
    mutex_unlock(&process.sharing_lock);
}
