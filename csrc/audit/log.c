#include "log.h"

#include "text.h"

enum log_level log_threshold = LOG_WARNING;

static uint64_t signal_bit(unsigned number)
{
    return UINT64_C(1) << (number - 1);
}

/* A write can raise a signal that would end or stop the host: to a pipe that nobody reads any more, to a file at its
 * size limit, or to the terminal from the background. A blocked SIGTTOU is not sent; the other two are taken back,
 * unless the program had one waiting already. */
static void write_to_stderr(const char *line, size_t length)
{
    enum { BLOCK = 0, SET = 2, PIPE_SIGNAL = 13, TERMINAL_SIGNAL = 22, FILE_SIZE_SIGNAL = 25 };
    uint64_t blocked = signal_bit(PIPE_SIGNAL) | signal_bit(TERMINAL_SIGNAL) | signal_bit(FILE_SIZE_SIGNAL);
    uint64_t blocked_before = 0, waiting_before = 0;
    sys_call(NR_SIGPROCMASK, BLOCK, (long)&blocked, (long)&blocked_before, sizeof blocked);
    sys_call(NR_SIGPENDING, (long)&waiting_before, sizeof waiting_before, 0, 0);
    long result = sys_call(NR_WRITE, 2, (long)line, (long)length, 0);
    uint64_t raised = result == -ERR_PIPE   ? signal_bit(PIPE_SIGNAL)
                      : result == -ERR_FBIG ? signal_bit(FILE_SIZE_SIGNAL)
                                            : 0;
    if (raised & ~waiting_before)
        sys_call(NR_SIGTIMEDWAIT, (long)&raised, 0, (long)&(struct sys_time){0}, sizeof raised);
    sys_call(NR_SIGPROCMASK, SET, (long)&blocked_before, 0, sizeof blocked_before);
}

void log_line(enum log_level level, const char *format, ...)
{
    if (level > log_threshold)
        return;
    char line[768];
    struct vgpu_text text = vgpu_text_in(line, sizeof line);
    vgpu_text_format(&text, "vgpu: ");
    __builtin_va_list arguments;
    __builtin_va_start(arguments, format);
    vgpu_text_vformat(&text, format, arguments);
    __builtin_va_end(arguments);
    line[text.length] = '\n';
    write_to_stderr(line, text.length + 1);
}
