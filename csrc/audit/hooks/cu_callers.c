#include "cu_callers.h"

#include "grant/process.h"
#include "grant/slices.h"
#include "loader/objects.h"
#include "log.h"

/* Parts of the names of files that take the count for the card's identity. MIGraphX throws if it is below the
 * smallest card of the architecture. AITER's attention and GEMM modules look their kernels up by it. */
static const char identity_files[] = "migraphx,mha_fwd,mha_varlen_fwd,fmha_v3_,module_gemm_,module_batched_gemm_";

/* AITER has three sources for the count: it runs rocminfo, it asks PyTorch, and its modules ask HIP. It sizes buffers
 * by one and fills them by another, so the three must agree. Its tuning tables have rows for whole cards only, so
 * they get the card's count, unless PyTorch was told the slice's before AITER came: PyTorch keeps its first answer.
 * Fork keeps these flags, as it keeps that answer. */
static bool has_loaded_aiter, torch_has_slice_count;
static const char aiter_paths[] = "/aiter/jit/,/.aiter/,/module_aiter_,/libaiter";

static STARTUP_STATE const char *program_path;

void cu_callers_note_program(const char *path)
{
    program_path = path;
}

static const char *file_name(const char *path)
{
    const char *name = path;
    for (; *path; path++)
        if (*path == '/')
            name = path + 1;
    return name;
}

static bool contains(const char *text, const char *part, size_t length)
{
    for (; *text; text++) {
        size_t same = 0;
        while (same < length && text[same] == part[same])
            same++;
        if (same == length)
            return true;
    }
    return false;
}

/* `parts` are separated by commas. Spaces around them do not count. */
static bool contains_any(const char *text, const char *parts)
{
    while (*(parts = vgpu_skip_spaces(parts))) {
        size_t end = 0;
        while (parts[end] && parts[end] != ',')
            end++;
        size_t length = end;
        while (length && vgpu_is_space(parts[length - 1]))
            length--;
        if (length && contains(text, parts, length))
            return true;
        parts += end + (parts[end] == ',');
    }
    return false;
}

/* AITER_JIT_DIR can put the modules anywhere, but the first one always has AITER in its name. */
static bool is_aiter(const char *path)
{
    return contains_any(path, aiter_paths) || (has_loaded_aiter && vgpu_after(file_name(path), "module_"));
}

void cu_callers_note_library(const struct loaded_object *object)
{
    if (has_loaded_aiter || !is_aiter(object->path))
        return;
    has_loaded_aiter = true;
    /* The variable may also have come from a parent that chose otherwise. */
    if (torch_has_slice_count || settings_get(&slices.at_start, ROCMINFO_VARIABLE))
        objects_set_variable(object, ROCMINFO_VARIABLE, torch_has_slice_count ? "slice" : "card", true);
    if (torch_has_slice_count)
        log_line(LOG_WARNING, "AITER will not find its tuned kernels: PyTorch was told the slice's CU count before "
                              "AITER was loaded (import aiter first, or set " CARD_CUS_VARIABLE "=libtorch_hip)");
}

bool cu_caller_gets_card_count(const void *caller)
{
    const struct cu_settings *settings = &process.cu_settings;
    if (settings->report != REPORT_BY_CALLER)
        return settings->report == REPORT_CARD;

    const char *program = file_name(program_path ? program_path : "");
    if (contains_any(program, identity_files) || contains_any(program, settings->card_files))
        return true;
    if (vgpu_equal(program, "rocminfo"))
        return settings->rocminfo_report != REPORT_SLICE;

    const char *path = objects_path_at(caller);
    if (!path)
        return false;
    const char *name = file_name(path);
    if (contains_any(name, identity_files) || contains_any(name, settings->card_files))
        return true;
    if (!vgpu_after(name, "libtorch_hip"))
        return is_aiter(path) && !torch_has_slice_count;
    torch_has_slice_count |= !has_loaded_aiter && !settings->expects_aiter;
    return !torch_has_slice_count;
}
