/* The entry points that the dynamic loader calls. */
#include "grant/hip_devices.h"
#include "grant/login.h"
#include "grant/process.h"
#include "grant/slices.h"
#include "hooks/cu_callers.h"
#include "hooks/hooks.h"
#include "log.h"
#include "objects.h"
#include "patch.h"
#include "tls.h"

#define EXPORTED __attribute__((visibility("default")))

EXPORTED unsigned la_version(unsigned version);
EXPORTED unsigned la_objopen(struct loaded_object *object, long namespace_id, uintptr_t *cookie);
EXPORTED void la_activity(uintptr_t *cookie, unsigned activity);
EXPORTED unsigned la_objclose(uintptr_t *cookie);

/* LD_AUDIT may list the shim several times, once for each nested slice, and the loader then loads as many instances.
 * The first serves them all. They count themselves in the unused value of the auxiliary vector's end marker: every
 * instance can find it, and exec resets it. */
#define INSTANCE_TAG UINT64_C(0x7667707500000000)

static STARTUP_STATE struct vgpu_command command;
static STARTUP_STATE uint64_t *instance_counter;
static STARTUP_STATE const struct loaded_object *program;
static STARTUP_STATE bool is_spare, has_loaded_program, has_loaded_rocm;

__attribute__((constructor)) static void count_instance(UNUSED int argc, char **argv, char **environment)
{
    command = vgpu_command_of(argv, environment);
    instance_counter = vgpu_command_auxiliary(&command, 0) + 1;
    is_spare = (*instance_counter & ~(uint64_t)UINT32_MAX) == INSTANCE_TAG;
    *instance_counter = is_spare ? *instance_counter + 1 : INSTANCE_TAG + 1;
}

unsigned la_version(unsigned version)
{
    return version < 2 ? version : 2;
}

/* Processes without ROCm, which are most, are spared the list of objects. */
static void start_listing_objects(const struct loaded_object *newest)
{
    has_loaded_rocm = true;
    for (const struct loaded_object *object = program; object && object != newest; object = object->next)
        objects_add(object);
    objects_add(newest);
    cu_callers_note_program(vgpu_command_path(&command));
}

/* Libraries are known by what they define, as wheels ship them under other names. */
static void hook_if_rocm(struct image *image)
{
    const struct loaded_object *object = image->object;
    bool is_hip = IMAGE_DEFINES(image, "hipMalloc");
    bool is_rocr = IMAGE_DEFINES(image, "hsa_init");
    bool is_smi = IMAGE_DEFINES(image, "rsmi_init") || IMAGE_DEFINES(image, "amdsmi_init");
    bool calls_driver = is_hip || is_rocr || IMAGE_DEFINES(image, "hsaKmtOpenKFD") || IMAGE_DEFINES(image, "drmIoctl");
    bool is_amdgpu = IMAGE_DEFINES(image, "amdgpu_query_info");
    if (!calls_driver && !is_smi && !is_amdgpu)
        return;
    if (slices.is_login && !login_is_limited())
        return;

    process_prepare();
    if (!has_loaded_rocm)
        start_listing_objects(object);
    struct library *library = library_add(object);
    if (library) {
        const struct hook imports[] = {
            {"ioctl", ioctl_hook, 0}, {"munmap", munmap_hook, 0}, {"getenv", rocr_getenv_hook, 0}};
        patch_imports(library, image, imports, 2 * (size_t)calls_driver + is_rocr);
        if (is_hip) {
            hip_devices_update_at_load();
            hook_hip_memory(library, image);
            hook_hip_reports(library, image);
        }
        if (is_rocr) {
            hook_hsa_memory(library, image);
            hook_hsa_queues(library, image);
            hook_hsa_reports(library, image);
            hook_hsa_start(library, image);
        }
        if (is_amdgpu)
            hook_drm_reports(library, image);
        if (is_smi) {
            library->is_smi = true;
            hook_amd_smi(library, image);
            hook_rocm_smi(library, image);
        }
    }
    if (library && !library->has_failed) {
        log_line(LOG_DEBUG, "hooked %q", object->path);
        return;
    }
    log_line(LOG_ERROR, "refusing the GPU: cannot hook %q: %s", object->path,
             library ? "out of memory, or of room for hooks" : "32 ROCm libraries are loaded already");
    patch_to_fail_loading(image);
}

/* Returns 0 to ask for no la_symbind calls, which would slow every lookup. */
unsigned la_objopen(struct loaded_object *object, long namespace_id, UNUSED uintptr_t *cookie)
{
    /* Before the program come only further auditors. */
    if (is_spare || (!program && namespace_id))
        return 0;
    if (!program) {
        program = object;
        slices_enter(command.environment, (uint32_t)*instance_counter);
        hip_devices_update_at_start(command.environment);
        if (slices.is_login)
            login_leave_if_unlimited(command.environment);
    }
    struct image image;
    if (!image_open(&image, object))
        return 0;
    if (!has_loaded_program && object != program && !tls_make_room(&image, &command) && slices.is_login)
        login_restart_without_shim(&command, object->path);
    /* People run libc.so.6 to learn its version, and under any auditor the loader then fails an assertion. */
    if (object == program && slices.is_login && IMAGE_DEFINES(&image, "gnu_get_libc_version"))
        login_restart_without_shim(&command, NULL);
    if (has_loaded_rocm)
        objects_add(object);
    if (has_loaded_program)
        cu_callers_note_library(object);
    hook_if_rocm(&image);
    return 0;
}

/* The program's list of libraries is first consistent just before their initialisers run. */
void la_activity(UNUSED uintptr_t *cookie, unsigned activity)
{
    enum { CONSISTENT = 0 };
    if (program && activity == CONSISTENT)
        has_loaded_program = true;
}

/* A cookie starts as the object's address. glibc 2.17 passes no cookie in one call at exit. */
unsigned la_objclose(uintptr_t *cookie)
{
    if (cookie && has_loaded_rocm) {
        library_remove((const struct loaded_object *)*cookie);
        objects_remove((const struct loaded_object *)*cookie);
    }
    return 0;
}
