/* One-line messages on stderr. Formats are those of vgpu_text_format. */
#ifndef VGPU_LOG_H
#define VGPU_LOG_H

/* The values of LIBHIP_LOG_LEVEL. Errors are always shown. */
enum log_level { LOG_ERROR = 1, LOG_WARNING, LOG_INFO, LOG_DEBUG };

extern enum log_level log_threshold;

void log_line(enum log_level level, const char *format, ...);

#endif
