/* The slices that this process is in. Fork keeps them. All but a login's are settled before the program starts. */
#ifndef VGPU_SLICES_H
#define VGPU_SLICES_H

#include "grant.h"
#include "grant_live.h"
#include "loader/library.h"
#include "settings.h"

struct slice {
    const struct vgpu_grant *grant; /* mapped, so that a resize shows at once */
    const char *ledger_path;
    /* As checked on entry. The mapping may change under us. */
    uint32_t gpu_count;
    uint64_t ledger_id;
};

struct slices {
    struct environment at_start;
    size_t count;
    struct slice list[VGPU_MAX_NESTING]; /* innermost first; every allocation is charged to all */
    const char *problem;                 /* not NULL: why the GPU is refused */
    bool is_login;                       /* it started with the login's shim alone; see login.h */
};

extern struct slices slices;

static inline bool slice_has_flag(const struct slice *slice, enum vgpu_grant_flag flag)
{
    return __atomic_load_n(&slice->grant->flags, __ATOMIC_RELAXED) & flag;
}

/* The slice's ROCR_VISIBLE_DEVICES, or NULL if it has none. */
static inline const char *slice_visible_devices(const struct slice *slice)
{
    const struct vgpu_grant *grant = slice->grant;
    return grant->flags & VGPU_GRANT_HAS_VISIBLE_DEVICES && vgpu_grant_is_sound(grant) ? grant->visible_devices : NULL;
}

/* The variables as `library` sees them now. */
static inline struct environment slices_environment(const struct library *library)
{
    struct environment environment = slices.at_start;
    if (library->getenv)
        environment.getenv = (const char *(*)(const char *)) * library->getenv;
    return environment;
}

/* Silent, whatever goes wrong: most processes never touch the GPU. */
void slices_enter(char *const *environment, uint32_t shim_instance_count);

/* For a process that is in no slice yet. `folder` ends in a slash. */
void slices_enter_late(const char *folder);

#endif
