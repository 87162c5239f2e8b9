#include "settings.h"

#include "words.h"
#include "command.h"
#include "log.h"
#include "size.h"

const char *settings_get(const struct environment *environment, const char *name)
{
    return environment->getenv ? environment->getenv(name) : vgpu_variable(environment->at_start, name);
}

/* NULL if the variable is unset or blank. */
static const char *get_nonblank(const struct environment *environment, const char *name)
{
    const char *value = settings_get(environment, name);
    return value && *vgpu_skip_spaces(value) ? value : NULL;
}

struct indexed_name settings_limit_name(uint32_t gpu_index)
{
    struct indexed_name name;
    struct vgpu_text text = vgpu_text_in(name.text, sizeof name.text);
    vgpu_text_format(&text, LIMIT_VARIABLE "_%lu", (uint64_t)gpu_index);
    return name;
}

bool settings_parse_limit(const char *name, const char *value, uint64_t *limit_bytes, struct vgpu_text *problem)
{
    uint64_t bytes;
    enum vgpu_size_result result = vgpu_size_parse(value, &bytes);
    if (result == VGPU_SIZE_UNSET)
        return true;
    if (result == VGPU_SIZE_OK || result == VGPU_SIZE_WHOLE_GPU) {
        *limit_bytes = bytes;
        return true;
    }
    char hint[128];
    vgpu_size_hint(value, hint, sizeof hint);
    vgpu_text_format(problem, "%s='%q' %s (%s)", name, value, vgpu_size_problem(result), hint);
    return false;
}

bool settings_parse_mask(const char *value, uint32_t gpu_index, struct vgpu_mask *cus, struct vgpu_mask *gpus,
                         struct vgpu_text *problem)
{
    enum vgpu_mask_result result = vgpu_mask_parse(value, gpu_index, cus, gpus);
    if (result)
        vgpu_text_format(problem, MASK_VARIABLE "='%q' %s (write it like 0:0-75 or 0:0-75;1:76-151)", value,
                         vgpu_mask_problem(result));
    return !result;
}

bool settings_priority(const struct environment *environment, uint32_t *priority, struct vgpu_text *problem)
{
    const char *value = get_nonblank(environment, "AMD_TASK_PRIORITY");
    *priority = VGPU_PRIORITY_UNCHANGED;
    if (!value || vgpu_parse_priority(value, priority))
        return true;
    vgpu_text_format(problem, "AMD_TASK_PRIORITY='%q' is not a priority (write 0 for high or 1 for low)", value);
    return false;
}

bool settings_switch(const struct environment *environment, const char *name, bool *is_on, struct vgpu_text *problem)
{
    const char *value = get_nonblank(environment, name);
    *is_on = false;
    if (!value || vgpu_parse_switch(value, is_on))
        return true;
    vgpu_text_format(problem, "%s='%q' is neither on nor off (write true or false)", name, value);
    return false;
}

/* Leaves `*report` alone if the variable is unset. */
static bool parse_cu_report(const struct environment *environment, const char *name, enum cu_report *report,
                            struct vgpu_text *problem)
{
    const char *value = get_nonblank(environment, name);
    if (value && !vgpu_is_word(value, "slice") && !vgpu_is_word(value, "card")) {
        vgpu_text_format(problem, "%s='%q' names no CU count (write slice or card)", name, value);
        return false;
    }
    if (value)
        *report = vgpu_is_word(value, "card") ? REPORT_CARD : REPORT_SLICE;
    return true;
}

/* For another program's variable, whose mistakes are not ours to report. */
static bool is_on(const struct environment *environment, const char *name)
{
    const char *value = get_nonblank(environment, name);
    return value && (vgpu_is_word(value, "1") || vgpu_is_word(value, "true"));
}

bool settings_cu_reports(const struct environment *environment, struct cu_settings *settings, struct vgpu_text *problem)
{
    bool reports_all_cus;
    if (!settings_switch(environment, "VGPU_REPORT_ALL_CUS", &reports_all_cus, problem))
        return false;
    settings->report = reports_all_cus ? REPORT_CARD : REPORT_BY_CALLER;
    settings->expects_aiter = is_on(environment, "VLLM_ROCM_USE_AITER") || is_on(environment, "SGLANG_USE_AITER");
    const char *files = get_nonblank(environment, CARD_CUS_VARIABLE);
    struct vgpu_text copy = vgpu_text_in(settings->card_files, sizeof settings->card_files);
    vgpu_text_format(&copy, "%s", files ? files : "");
    if (copy.overflowed) {
        vgpu_text_format(problem,
                         CARD_CUS_VARIABLE " is longer than 1023 bytes (a part of each file's name is enough)");
        return false;
    }
    return parse_cu_report(environment, "VGPU_REPORT_CUS", &settings->report, problem) &&
           parse_cu_report(environment, ROCMINFO_VARIABLE, &settings->rocminfo_report, problem);
}

/* A wrong level changes nothing that is enforced, so it is no reason to refuse the GPU. */
void settings_apply_log_level(const struct environment *environment)
{
    const char *value = get_nonblank(environment, "LIBHIP_LOG_LEVEL");
    uint64_t level;
    if (value && vgpu_parse_number(value, &level))
        log_threshold = level < LOG_ERROR ? LOG_ERROR : (enum log_level)min_u64(level, LOG_DEBUG);
}

uint32_t settings_gpu_count(const struct environment *environment)
{
    struct vgpu_mask cus, named;
    vgpu_mask_parse(settings_get(environment, MASK_VARIABLE), 0, &cus, &named);
    for (char *const *entry = environment->at_start; *entry; entry++) {
        const char *cursor = vgpu_after(*entry, LIMIT_VARIABLE "_");
        uint64_t index;
        if (cursor && vgpu_take_number(&cursor, 10, &index))
            vgpu_mask_add(&named, index);
    }
    uint32_t count = VGPU_MAX_GPUS;
    while (count && !vgpu_mask_has(&named, count - 1))
        count--;
    return count;
}

static bool record_gpus(const struct environment *environment, struct vgpu_grant *grant, struct vgpu_text *problem)
{
    const char *limit = settings_get(environment, LIMIT_VARIABLE), *mask = settings_get(environment, MASK_VARIABLE);
    grant->limit_variable_hash = vgpu_hash(limit);
    grant->mask_variable_hash = vgpu_hash(mask);
    grant->other_gpus_limit_bytes = VGPU_UNLIMITED;
    struct vgpu_mask cus, named;
    if (!settings_parse_limit(LIMIT_VARIABLE, limit, &grant->other_gpus_limit_bytes, problem) ||
        !settings_parse_mask(mask, 0, &cus, &named, problem))
        return false;
    if (vgpu_mask_count(&named) && !grant->gpu_count) {
        vgpu_text_format(problem, MASK_VARIABLE "='%q' names no GPU that exists (they count from 0)", mask);
        return false;
    }
    for (uint32_t index = 0; index < grant->gpu_count; index++) {
        struct indexed_name name = settings_limit_name(index);
        const char *value = settings_get(environment, name.text);
        struct vgpu_grant_gpu *gpu = &grant->gpus[index];
        *gpu = (struct vgpu_grant_gpu){.limit_bytes = grant->other_gpus_limit_bytes,
                                       .limit_variable_hash = vgpu_hash(value)};
        vgpu_mask_parse(mask, index, &gpu->cus, &named);
        if (!settings_parse_limit(name.text, value, &gpu->limit_bytes, problem))
            return false;
    }
    return true;
}

void settings_record(const struct environment *environment, struct vgpu_grant *grant, uint32_t gpu_count)
{
    struct vgpu_text problem = vgpu_text_in(grant->problem, sizeof grant->problem);
    grant->flags = VGPU_GRANT_FROM_ENVIRONMENT;
    grant->gpu_count = gpu_count;
    bool oversubscribe;
    if (!record_gpus(environment, grant, &problem) || !settings_priority(environment, &grant->priority, &problem) ||
        !settings_switch(environment, "HIP_OVERSUBSCRIBE", &oversubscribe, &problem))
        return;
    if (oversubscribe)
        grant->flags |= VGPU_GRANT_OVERSUBSCRIBE;

    const char *visible = settings_get(environment, VISIBLE_VARIABLE);
    if (!visible)
        return;
    struct vgpu_text copy = vgpu_text_in(grant->visible_devices, sizeof grant->visible_devices);
    vgpu_text_format(&copy, "%s", visible);
    grant->flags |= VGPU_GRANT_HAS_VISIBLE_DEVICES;
    if (copy.overflowed)
        vgpu_text_format(&problem, VISIBLE_VARIABLE " is longer than 3071 bytes (list each GPU once)");
}
