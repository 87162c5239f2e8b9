#include "login.h"

#include "log.h"
#include "slices.h"

/* A link whose target is the first uid of an ordinary user. */
#define SWITCH_PATH "/usr/local/lib/vgpu/all-users"
#define LOGINS_FOLDER "/run/vgpu/logins/"

enum { NOBODY_UID = 65534, ANSWER_SECONDS = 10, RESTART_SECONDS = 3, RETRY_MS = 50 };
enum { UNIX_FAMILY = 1, PACKET_SOCKET = 5, SOCKET_NO_WAIT = 04000, POLL_READ = 1 };

static char problem_storage[600];

static uint64_t own_uid(void)
{
    return (uint64_t)sys_call(NR_GETEUID, 0, 0, 0, 0);
}

static long read_link(const char *path, char *target, size_t capacity)
{
    long length = sys_call(NR_READLINK, (long)path, (long)target, (long)capacity - 1, 0);
    target[length < 0 ? 0 : length] = '\0';
    return length;
}

static bool read_switch(void)
{
    char target[24] = "";
    if (read_link(SWITCH_PATH, target, sizeof target) == -ERR_NOENT)
        return false;
    /* A damaged switch must not lift the limits. */
    uint64_t first_uid = 1000, uid = own_uid(), number;
    const char *digits = target;
    if (vgpu_take_number(&digits, 10, &number))
        first_uid = number;
    if (uid && uid >= first_uid && uid != NOBODY_UID)
        return true;
    /* In a user namespace that a user made, the uid says nothing. There, root's files seem to be another's. */
    struct sys_stat status = {0};
    sys_call(NR_LSTAT, (long)SWITCH_PATH, (long)&status, 0, 0);
    return status.uid != 0;
}

/* Empty, not removed: Go finds the auxiliary vector by counting the variables. False if it names other libraries. */
static bool empty_variable(char **environment)
{
    static char empty_entry[] = "LD_AUDIT=";
    for (char **entry = environment; *entry; entry++)
        if (vgpu_equal(*entry, "LD_AUDIT=" LOGIN_SHIM))
            *entry = empty_entry;
    const char *value = vgpu_variable(environment, "LD_AUDIT");
    return value && !*value;
}

void login_leave_if_unlimited(char **environment)
{
    if (!read_switch())
        empty_variable(environment);
}

void login_restart_without_shim(const struct vgpu_command *command, const char *library_path)
{
    if (!empty_variable(command->environment))
        return;
    if (library_path && read_switch())
        log_line(LOG_WARNING, "this program runs with no GPU limit: no audit library works with the TLS of %q",
                 library_path);
    vgpu_command_restart(command, "LD_AUDIT", "");
}

/* The loader's lock protects these. */
bool login_is_limited(void)
{
    static bool is_known, is_limited;
    if (!is_known)
        is_limited = read_switch();
    is_known = true;
    return is_limited;
}

/* Needs no agent. A slice that no other process holds may be ending, so only the agent can hand that one out. */
static bool enter_live_slice(void)
{
    char path[256], folder[192] = "";
    struct vgpu_text text = vgpu_text_in(path, sizeof path);
    vgpu_text_format(&text, LOGINS_FOLDER "%lu", own_uid());
    if (read_link(path, folder, sizeof folder) <= 0)
        return false;
    text = vgpu_text_in(path, sizeof path);
    vgpu_text_format(&text, "%s" VGPU_GRANT_NAME, folder);
    int fd = sys_open(path, OPEN_READ);
    if (fd < 0)
        return false;
    /* Without the first check, two latecomers could each take the other for a holder. */
    if (vgpu_file_is_locked(fd, VGPU_HOLD_LOCK, 1) == 1 &&
        vgpu_file_lock(fd, VGPU_LOCK_SHARED, VGPU_HOLD_LOCK, 1) == 0 && vgpu_file_is_locked(fd, VGPU_HOLD_LOCK, 1) == 1)
        slices_enter_late(folder);
    sys_close(fd);
    return slices.count;
}

/* It tries for a while, so that a restart of the agent, as for an upgrade, refuses nobody. */
static long connect_to_agent(int fd)
{
    static const struct {
        uint16_t family;
        char path[108];
    } address = {UNIX_FAMILY, LOGINS_FOLDER "agent"};
    uint64_t deadline_ns = sys_clock_ns(SINCE_BOOT_CLOCK) + RESTART_SECONDS * SECOND_NS;
    long result;
    while ((result = sys_call(NR_CONNECT, fd, (long)&address, sizeof address, 0)) < 0 &&
           sys_clock_ns(SINCE_BOOT_CLOCK) < deadline_ns)
        sys_sleep_ns(RETRY_MS * MILLISECOND_NS);
    return result;
}

/* The connection is the whole request: the kernel tells the agent whose it is. Returns the answer's length, 0 if none
 * came, or a negative errno. */
static long ask_agent(int fd, char *answer, size_t capacity)
{
    long result = connect_to_agent(fd);
    if (result < 0)
        return result == -ERR_AGAIN ? 0 : result;
    uint64_t deadline_ns = sys_clock_ns(SINCE_BOOT_CLOCK) + ANSWER_SECONDS * SECOND_NS;
    while ((result = sys_call(NR_READ, fd, (long)answer, (long)capacity - 1, 0)) == -ERR_AGAIN) {
        uint64_t left_ms = subtract_or_zero(deadline_ns, sys_clock_ns(SINCE_BOOT_CLOCK)) / MILLISECOND_NS;
        if (!left_ms)
            return 0;
        struct {
            int fd;
            int16_t wanted, found;
        } watch = {fd, POLL_READ, 0};
        sys_call(NR_POLL, (long)&watch, 1, (long)left_ms, 0);
    }
    answer[result < 0 ? 0 : result] = '\0';
    return result;
}

static void refuse(const char *reason)
{
    struct vgpu_text text = vgpu_text_in(problem_storage, sizeof problem_storage);
    vgpu_text_format(&text, "cannot book your slice: %s", reason);
    slices.problem = problem_storage;
}

static void enter_through_agent(void)
{
    int fd = (int)sys_call(NR_SOCKET, UNIX_FAMILY, PACKET_SOCKET | SOCKET_NO_WAIT | OPEN_CLOSE_ON_EXEC, 0, 0);
    if (fd < 0) {
        refuse("this process cannot make a socket (raise ulimit -n, or start it with vgpu-run)");
        return;
    }
    /* The answer is the slice's folder, or why there is none. The agent holds the slice until we hang up. */
    char answer[512] = "";
    long length = ask_agent(fd, answer, sizeof answer);
    if (length < 0)
        refuse("vgpu agent is not running (ask the admin to start vgpu-agent, or use vgpu-run)");
    else if (length == 0)
        refuse("vgpu agent does not answer (ask the admin to restart vgpu-agent, or use vgpu-run)");
    else if (answer[0] != '/')
        refuse(answer);
    else
        slices_enter_late(answer);
    sys_close(fd);
}

/* Users of a machine with several GPUs are used to picking one by its number. HIP would only say "no device". */
static void warn_of_stray_index(const struct library *library)
{
    struct environment environment = slices_environment(library);
    const char *name = "HIP_VISIBLE_DEVICES", *value = settings_get(&environment, name);
    if (!value || !*value)
        value = settings_get(&environment, name = "CUDA_VISIBLE_DEVICES");
    const char *digits = value;
    uint64_t index, gpu_count = slices.list[0].gpu_count;
    if (value && vgpu_take_number(&digits, 10, &index) && index >= gpu_count)
        log_line(LOG_WARNING, "%s=%q selects no GPU: your login has %lu, counted from 0 (unset it, or use vgpu-run)",
                 name, value, gpu_count);
}

void login_enter(const struct library *library)
{
    if (!enter_live_slice())
        enter_through_agent();
    if (slices.count)
        warn_of_stray_index(library);
}
