#include "bare.h"

#include "grant.h"
#include "ledger.h"
#include "ledger_read.h"

/* The first process needs microseconds, unless it is stopped or starved just then. */
#define PATIENCE_NS (5000 * MILLISECOND_NS)
#define RETRY_NS (MILLISECOND_NS / 4)

const char *bare_default_path(char *buffer, size_t capacity)
{
    uint64_t key = vgpu_namespace_inode("/proc/self/ns/mnt");
    struct sys_stat status = {0};
    if (!key && sys_call(NR_STAT, (long)"/", (long)&status, 0, 0) == 0)
        key = status.device << 32 ^ status.inode;
    bool has_shared_memory = sys_call(NR_STAT, (long)"/dev/shm", (long)&status, 0, 0) == 0;
    struct vgpu_text text = vgpu_text_in(buffer, capacity);
    vgpu_text_format(&text, "%s/vgpu-ledger-%lu", has_shared_memory ? "/dev/shm" : "/tmp", key);
    return buffer;
}

/* fs.protected_regular forbids O_CREAT on another user's file in a sticky folder, so try without it first. */
static int open_or_create(const char *path, int flags)
{
    int fd = sys_open(path, flags);
    if (fd != -ERR_NOENT)
        return fd;
    fd = sys_open(path, flags | OPEN_CREATE_NEW);
    if (fd >= 0)
        sys_call(NR_FCHMOD, fd, 0666, 0, 0); /* a container's processes may be several users */
    return fd == -ERR_EXIST ? sys_open(path, flags) : fd;
}

/* Another user has created the file and is about to open it to everyone. */
static bool is_being_created(const char *path)
{
    struct sys_stat status = {0};
    return sys_call(NR_STAT, (long)path, (long)&status, 0, 0) == 0 &&
           sys_now_ns() / (1000 * MILLISECOND_NS) - status.changed.seconds <= 1;
}

/* An unused ledger of any version may be overwritten. Any other file that is not empty is somebody's data. */
static int check_disposable(int fd)
{
    uint64_t stamp[2];
    int64_t result = vgpu_file_read_head(fd, stamp, sizeof stamp, 0, VGPU_LEDGER_MAGIC, VGPU_LEDGER_VERSION);
    return result >= 0 || result == VGPU_ERROR_DAMAGED || result == VGPU_ERROR_NEWER ? 0 : (int)result;
}

/* The ledger's id is written last: if we are killed before that, nobody takes this grant for a whole one. */
static int start_afresh(int fd, const struct environment *environment)
{
    const uint64_t grant_offset = offsetof(struct vgpu_ledger, grant), id = sys_now_ns() | 1;
    uint32_t gpu_count = settings_gpu_count(environment);
    size_t bytes = grant_offset + vgpu_grant_bytes(gpu_count);
    int result;
    if ((result = check_disposable(fd)) < 0 || (result = vgpu_ledger_create(fd, 0)) < 0 ||
        (result = vgpu_file_wipe_from(fd, grant_offset + sizeof(struct vgpu_grant))) < 0 ||
        (result = vgpu_file_back(fd, 0, bytes)) < 0)
        return result;
    struct vgpu_ledger *ledger = sys_map_file(fd, bytes, MAP_FOR_READ_WRITE);
    if (!ledger)
        return -ERR_NOMEM;
    vgpu_grant_init(&ledger->grant, id);
    settings_record(environment, &ledger->grant, gpu_count);
    ledger->head.recorder_pid = sys_pid();
    __atomic_store_n(&ledger->head.id, id, __ATOMIC_RELEASE);
    sys_unmap(ledger, bytes);
    return 0;
}

/* Up to 10 ms early. UINT64_MAX if it is not known. */
static uint64_t process_started_at_ns(void)
{
    enum { FIELDS_FROM_NAME_TO_START = 20, TICK_MS = 10 };
    char status[512] = "";
    int fd = sys_open("/proc/self/stat", OPEN_READ);
    if (fd < 0)
        return UINT64_MAX;
    sys_call(NR_READ, fd, (long)status, sizeof status - 1, 0);
    sys_close(fd);
    /* The name ends at the last parenthesis, whatever it holds. */
    const char *cursor = status + vgpu_length(status);
    while (cursor > status && *cursor != ')')
        cursor--;
    for (int spaces = 0; *cursor && spaces < FIELDS_FROM_NAME_TO_START; cursor++)
        spaces += *cursor == ' ';
    uint64_t ticks, now_ns = sys_now_ns();
    if (!vgpu_take_number(&cursor, 10, &ticks))
        return UINT64_MAX;
    return now_ns - (sys_clock_ns(SINCE_BOOT_CLOCK) - ticks * TICK_MS * MILLISECOND_NS);
}

/* Asked when no lock is left on the ledger. */
static bool is_still_in_use(int fd)
{
    struct vgpu_ledger_head head;
    if (vgpu_ledger_read_head(fd, &head) < 0 || !head.id)
        return false;
    /* exec lets go for a moment. An entry script that changes the variables and execs must not get a fresh start by
     * that. A process with this PID that was alive when the grant was recorded is the one that recorded it. */
    if (head.recorder_pid == sys_pid() && process_started_at_ns() <= head.created_at_ns)
        return true;
    struct vgpu_slot owner;
    for (uint32_t slot = 0; slot < head.slot_count; slot++)
        if (vgpu_ledger_read_slot(fd, slot, &owner) == 1)
            return true;
    return false;
}

static int join_holders(int fd)
{
    int result = vgpu_file_lock(fd, VGPU_LOCK_SHARED, VGPU_HOLD_LOCK, 1);
    if (result < 0)
        return result;
    struct vgpu_ledger_head head;
    result = vgpu_ledger_read_head(fd, &head);
    struct sys_stat status;
    bool is_unfinished = result == 0 ? !head.id : sys_fstat(fd, &status) == 0 && !status.size_bytes;
    return is_unfinished ? VGPU_ERROR_BUSY : result;
}

static int try_to_hold(const char *path, int flags, const struct environment *environment)
{
    int fd = open_or_create(path, flags);
    if (fd < 0)
        return fd == -ERR_ACCES && is_being_created(path) ? VGPU_ERROR_BUSY : fd;
    int result = vgpu_file_lock(fd, VGPU_LOCK_EXCLUSIVE, 0, 0);
    if (result == 0 && !is_still_in_use(fd))
        result = start_afresh(fd, environment);
    if (result == 0)
        result = vgpu_file_lock(fd, VGPU_LOCK_NONE, VGPU_FIRST_SLOT_LOCK, 0);
    if (result == 0 || result == VGPU_ERROR_BUSY)
        result = join_holders(fd);
    if (result == 0)
        return fd;
    sys_close(fd);
    return result;
}

int bare_hold_ledger(const char *path, bool is_default_path, const struct environment *environment)
{
    /* Anyone can plant a link at the default path. */
    int flags = OPEN_READ_WRITE | (is_default_path ? OPEN_NO_FOLLOW : 0);
    int result = try_to_hold(path, flags, environment);
    for (uint64_t waited_ns = 0; result == VGPU_ERROR_BUSY && waited_ns < PATIENCE_NS; waited_ns += RETRY_NS) {
        sys_sleep_ns(RETRY_NS);
        result = try_to_hold(path, flags, environment);
    }
    return result;
}
