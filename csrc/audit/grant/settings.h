/* HAMi's variables. Where one is wrong, these functions describe it in `problem` and return false. */
#ifndef VGPU_SETTINGS_H
#define VGPU_SETTINGS_H

#include "region.h"

#define LIMIT_VARIABLE "HIP_DEVICE_MEMORY_LIMIT"
#define MASK_VARIABLE "HSA_CU_MASK"
#define VISIBLE_VARIABLE "ROCR_VISIBLE_DEVICES"
#define LEDGER_VARIABLE "HIP_DEVICE_MEMORY_SHARED_CACHE"
#define CARD_CUS_VARIABLE "VGPU_CARD_CUS_FOR"
#define ROCMINFO_VARIABLE "VGPU_ROCMINFO_CUS"

/* The variables as the program has them now, if there is a libc to ask; else as the process started. */
struct environment {
    char *const *at_start;
    const char *(*getenv)(const char *name);
};

enum cu_report { REPORT_BY_CALLER, REPORT_SLICE, REPORT_CARD };

/* Whose CU count programs are told. */
struct cu_settings {
    enum cu_report report, rocminfo_report;
    bool expects_aiter;
    char card_files[1024]; /* parts of file names, separated by commas */
};

struct indexed_name {
    char text[sizeof LIMIT_VARIABLE + 12];
};

const char *settings_get(const struct environment *environment, const char *name);
struct indexed_name settings_limit_name(uint32_t gpu_index);

/* Leaves `*limit_bytes` alone if the value is unset. */
bool settings_parse_limit(const char *name, const char *value, uint64_t *limit_bytes, struct vgpu_text *problem);
bool settings_parse_mask(const char *value, uint32_t gpu_index, struct vgpu_mask *cus, struct vgpu_mask *gpus,
                         struct vgpu_text *problem);
bool settings_priority(const struct environment *environment, uint32_t *priority, struct vgpu_text *problem);
bool settings_switch(const struct environment *environment, const char *name, bool *is_on, struct vgpu_text *problem);
bool settings_cu_reports(const struct environment *environment, struct cu_settings *settings,
                         struct vgpu_text *problem);
void settings_apply_log_level(const struct environment *environment);

/* How many entries a grant needs for the GPUs that the variables name. */
uint32_t settings_gpu_count(const struct environment *environment);

/* Turns the variables into `grant`, which has room for `gpu_count` entries. A wrong one goes into its `problem`. */
void settings_record(const struct environment *environment, struct vgpu_grant *grant, uint32_t gpu_count);

#endif
