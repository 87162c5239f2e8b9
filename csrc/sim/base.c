/* Small tools: messages, files, threads and handle tables. */
#include "base.h"

#include <signal.h>
#include <stdarg.h>

#define CLOSE_MEMFD_ON_EXEC 1U

void warn(const char *format, ...)
{
    char message[PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    (void)dprintf(STDERR_FILENO, "vgpu simulator: %s\n", message);
}

bool format_path(char path[PATH_MAX], const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path, PATH_MAX, format, arguments);
    va_end(arguments);
    return length >= 0 && length < PATH_MAX;
}

/* A new sparse file. Folders of a machine are open to all users, so nothing that exists is reused. */
int create_for_everyone(int folder_fd, const char *path, u64 bytes)
{
    unlinkat(folder_fd, path, 0);
    int fd = kernel_open(folder_fd, path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd >= 0 && (fchmod(fd, 0666) != 0 || ftruncate(fd, (off_t)bytes) != 0)) {
        close(fd);
        unlinkat(folder_fd, path, 0);
        return -1;
    }
    return fd;
}

static bool holds(int folder_fd, const char *name, const char *contents, size_t bytes)
{
    char present[SMALL_FILE_BYTES];
    int fd = kernel_open(folder_fd, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0);
    if (fd < 0) {
        return false;
    }
    ssize_t count = read(fd, present, sizeof present);
    close(fd);
    return count == (ssize_t)bytes && memcmp(present, contents, bytes) == 0;
}

/* By rename, so that no reader sees half of it. */
void replace_file(int folder_fd, const char *name, const char *contents, size_t bytes)
{
    char draft[64];
    if (holds(folder_fd, name, contents, bytes)) {
        return;
    }
    (void)snprintf(draft, sizeof draft, ".%ld.%llu", syscall(SYS_gettid), (unsigned long long)now_ns());
    int fd = create_for_everyone(folder_fd, draft, 0);
    if (fd < 0) {
        return;
    }
    if (write(fd, contents, bytes) != (ssize_t)bytes || renameat(folder_fd, draft, folder_fd, name) != 0) {
        unlinkat(folder_fd, draft, 0);
    }
    close(fd);
}

/* A descriptor that reads as `contents`, or a negative errno. */
int open_contents(const char *contents, size_t bytes, int flags)
{
    int fd = (int)syscall(SYS_memfd_create, "vgpu-sim", flags & O_CLOEXEC ? CLOSE_MEMFD_ON_EXEC : 0);
    if (fd < 0) {
        return -errno;
    }
    if (pwrite(fd, contents, bytes, 0) != (ssize_t)bytes) {
        close(fd);
        return -ENOMEM;
    }
    return fd;
}

bool is_mapped(u64 address)
{
    return msync(pointer_to(address & ~(PAGE_BYTES - 1)), 1, MS_ASYNC) == 0;
}

/* The thread blocks all signals: they belong to the program. */
bool start_thread(void *(*run)(void *), const char *name)
{
    sigset_t all;
    sigset_t before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(&thread, NULL, run, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) {
        pthread_setname_np(thread, name);
        pthread_detach(thread);
    }
    return started;
}

void init_monotonic_condition(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

static u32 *table_link(const struct table *table, u32 number)
{
    return (u32 *)(table->items + (size_t)number * table->item_bytes);
}

static bool table_grow(struct table *table)
{
    u32 capacity = table->capacity ? table->capacity * 2 : 64;
    char *items = table->fixed ? NULL : realloc(table->items, (size_t)capacity * table->item_bytes);
    if (items) {
        table->items = items;
        table->capacity = capacity;
    }
    return items != NULL;
}

/* A zeroed item, or NULL if there is no room. Earlier items of a growing table may move. */
void *table_add(struct table *table, u32 *number)
{
    if (table->first_free) {
        *number = table->first_free - 1;
        table->first_free = *table_link(table, *number);
    } else if (table->count < table->capacity || table_grow(table)) {
        *number = table->count++;
    } else {
        return NULL;
    }
    u32 *item = table_link(table, *number);
    memset(item, 0, table->item_bytes);
    *item = TABLE_IN_USE;
    return item;
}

void *table_get(const struct table *table, u32 number)
{
    if (number >= table->count || *table_link(table, number) != TABLE_IN_USE) {
        return NULL;
    }
    return table_link(table, number);
}

void table_remove(struct table *table, u32 number)
{
    *table_link(table, number) = table->first_free;
    table->first_free = number + 1;
}
