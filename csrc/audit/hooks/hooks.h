/* Each of these hooks one kind of library. */
#ifndef VGPU_HOOKS_H
#define VGPU_HOOKS_H

#include "loader/library.h"

void hook_hip_memory(struct library *library, struct image *image);
void hook_hip_reports(struct library *library, struct image *image);
void hook_hsa_memory(struct library *library, struct image *image);
void hook_hsa_queues(struct library *library, struct image *image);
void hook_hsa_reports(struct library *library, struct image *image);
void hook_hsa_start(struct library *library, struct image *image);
void hook_drm_reports(struct library *library, struct image *image);
void hook_amd_smi(struct library *library, struct image *image);
void hook_rocm_smi(struct library *library, struct image *image);

/* Whether this process, or one that it was forked from, has called KFD. */
bool driver_has_seen_kfd(void);

/* The handlers of imports. */
int ioctl_hook(int fd, unsigned long request, void *arguments, SITE_AFTER_3);
int munmap_hook(void *address, size_t bytes, SITE_AFTER_2);
const char *rocr_getenv_hook(const char *name, SITE_AFTER_1);

#endif
