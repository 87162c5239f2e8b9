#include "buffers.h"

static uint64_t inode_of(int fd)
{
    struct sys_stat status;
    return sys_fstat(fd, &status) == 0 ? status.inode : 0;
}

static struct record_key shared_key(uint64_t inode)
{
    return (struct record_key){.id = inode, .space = RECORD_SHARED_BUFFER};
}

/* If the table cannot grow, the record is lost and its charge stays until the process ends. */
static void store(const struct record *record)
{
    struct record replaced;
    records_put(record, &replaced);
}

static bool is_kept_by_descriptor(const struct record *shared)
{
    return inode_of(shared->exported_fd) == shared->key.id;
}

static void release_shared(uint64_t inode)
{
    struct record shared;
    mutex_lock(&process.sharing_lock);
    if (records_take(shared_key(inode), &shared)) {
        if (--shared.handle_count || is_kept_by_descriptor(&shared)) {
            __atomic_fetch_add(&process.lingering_count, !shared.handle_count, __ATOMIC_RELAXED);
            store(&shared);
        } else {
            budget_refund(&shared.charge);
        }
    }
    mutex_unlock(&process.sharing_lock);
}

static void release(const struct record *handle)
{
    if (handle->shared_inode)
        release_shared(handle->shared_inode);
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

void buffers_exported(struct record_key handle, int dmabuf_fd)
{
    uint64_t inode = inode_of(dmabuf_fd);
    struct record record, shared;
    mutex_lock(&process.sharing_lock);
    if (inode && records_get(handle, &record)) {
        if (!record.shared_inode)
            record.shared_inode = inode;
        if (!records_get(shared_key(record.shared_inode), &shared))
            shared =
                (struct record){.key = shared_key(record.shared_inode), .charge = record.charge, .handle_count = 1};
        shared.exported_fd = dmabuf_fd;
        store(&shared);
        store(&record);
    }
    mutex_unlock(&process.sharing_lock);
}

void buffers_imported(struct record_key handle, int dmabuf_fd)
{
    uint64_t inode = inode_of(dmabuf_fd);
    struct record known, shared;
    mutex_lock(&process.sharing_lock);
    /* DRM answers a second import with the same handle, and one close ends both. */
    if (!records_get(handle, &known) && records_get(shared_key(inode), &shared)) {
        __atomic_fetch_sub(&process.lingering_count, !shared.handle_count, __ATOMIC_RELAXED);
        shared.handle_count++;
        store(&shared);
        store(&(struct record){.key = handle, .shared_inode = inode});
    }
    mutex_unlock(&process.sharing_lock);
}

static bool refund_if_gone(const struct record *shared)
{
    if (shared->handle_count || is_kept_by_descriptor(shared))
        return false;
    __atomic_fetch_sub(&process.lingering_count, 1, __ATOMIC_RELAXED);
    budget_refund(&shared->charge);
    return true;
}

void buffers_settle(void)
{
    if (!__atomic_load_n(&process.lingering_count, __ATOMIC_RELAXED))
        return;
    mutex_lock(&process.sharing_lock);
    records_sweep(RECORD_SHARED_BUFFER, refund_if_gone);
    mutex_unlock(&process.sharing_lock);
}
