#include "log.h"

#include "text.h"

enum log_level log_threshold = LOG_WARNING;

/* A stderr that nobody reads any more must not kill the host with SIGPIPE. */
static void write_to_stderr(const char *line, size_t length)
{
    enum { BLOCK = 0, SET = 2, PIPE_SIGNAL = 13 };
    uint64_t pipe_signal = UINT64_C(1) << (PIPE_SIGNAL - 1), blocked_before = 0;
    sys_call(NR_SIGPROCMASK, BLOCK, (long)&pipe_signal, (long)&blocked_before, sizeof pipe_signal);
    if (sys_call(NR_WRITE, 2, (long)line, (long)length, 0) == -ERR_PIPE)
        sys_call(NR_SIGTIMEDWAIT, (long)&pipe_signal, 0, (long)&(struct sys_time){0}, sizeof pipe_signal);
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
