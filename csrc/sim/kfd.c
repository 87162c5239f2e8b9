/* /dev/kfd: hands each call to its part, and answers the ones that keep no state. */
#include "driver.h"
#include "engine.h"

/* The oldest interface with all that ROCm's virtual memory calls need. */
#define INTERFACE_MAJOR 1
#define INTERFACE_MINOR 16

#define SIXTEEN_PIPES 0x44 /* with an interleave of 256 bytes */
#define SIXTEEN_PACKERS 0x400
#define FIRST_GFX_WITH_PACKERS 100300

static int get_apertures(struct get_apertures *call)
{
    const struct machine *machine = this_machine();
    struct aperture *apertures = pointer_to(call->apertures);
    if (call->count == 0) {
        call->count = machine->gpu_count;
        return 0;
    }
    if (!apertures) {
        return -EFAULT;
    }
    call->count = (u32)smaller(call->count, machine->gpu_count);
    for (u32 gpu = 0; gpu < call->count; gpu++) {
        apertures[gpu] = (struct aperture){.lds_base = 1ULL << 48,
                                           .lds_limit = (1ULL << 48) + UINT32_MAX,
                                           .scratch_base = 2ULL << 48,
                                           .scratch_limit = (2ULL << 48) + UINT32_MAX,
                                           .gpuvm_base = 0x10000,
                                           .gpuvm_limit = (1ULL << 47) - 1,
                                           .gpu_id = machine->gpus[gpu].id};
    }
    return 0;
}

static int acquire_vm(const struct acquire_vm *call)
{
    struct device_file file;
    int gpu = machine_find_gpu(this_machine(), call->gpu_id);
    if (gpu < 0 || !device_identify((int)call->drm_fd, &file) || file.gpu != gpu) {
        return -EINVAL;
    }
    fdinfo_show_memory_under(&file);
    return 0;
}

/* ROCr lays images out by this register. From gfx10.3 it also counts packers, which must suit the pipes. */
static int get_tile_config(struct tile_config *call)
{
    int gpu = machine_find_gpu(this_machine(), call->gpu_id);
    if (gpu < 0) {
        return -EINVAL;
    }
    bool has_packers = this_machine()->gpus[gpu].gfx_version >= FIRST_GFX_WITH_PACKERS;
    call->tile_count = call->macro_tile_count = 0;
    call->address_config = SIXTEEN_PIPES | (has_packers ? SIXTEEN_PACKERS : 0);
    return 0;
}

static int available_memory(struct available_memory *call)
{
    int gpu = machine_find_gpu(this_machine(), call->gpu_id);
    if (gpu < 0) {
        return -EINVAL;
    }
    call->bytes = books_available_bytes(this_machine(), (u32)gpu);
    return 0;
}

int kfd_ioctl(u32 number, union arguments *arguments)
{
    switch (number) {
    case KFD_GET_VERSION:
        arguments->version[0] = INTERFACE_MAJOR;
        arguments->version[1] = INTERFACE_MINOR;
        return 0;
    case KFD_GET_PROCESS_APERTURES_NEW:
        return get_apertures(&arguments->get_apertures);
    case KFD_ACQUIRE_VM:
        return acquire_vm(&arguments->acquire_vm);
    case KFD_AVAILABLE_MEMORY:
        return available_memory(&arguments->available_memory);
    case KFD_SET_XNACK_MODE:
        return svm_set_xnack_mode(&arguments->xnack);
    case KFD_SVM:
        return svm_ioctl(&arguments->svm);
    case KFD_GET_CLOCK_COUNTERS: {
        u64 now = now_ns();
        arguments->clock_counters = (struct clock_counters){now, now, now, NS_PER_SECOND};
        return 0;
    }
    case KFD_GET_TILE_CONFIG:
        return get_tile_config(&arguments->tile_config);
    case KFD_SET_MEMORY_POLICY:
    case KFD_SET_SCRATCH_BACKING_VA:
    case KFD_SET_TRAP_HANDLER:
    case KFD_RUNTIME_ENABLE:
    case KFD_ALLOC_QUEUE_GWS:
        return 0;
    case KFD_CREATE_QUEUE:
    case KFD_DESTROY_QUEUE:
    case KFD_UPDATE_QUEUE:
    case KFD_SET_CU_MASK:
        return queues_ioctl(number, arguments);
    case KFD_WAIT_EVENTS:
        engine_wake();
        return events_ioctl(number, arguments);
    case KFD_CREATE_EVENT:
    case KFD_DESTROY_EVENT:
    case KFD_SET_EVENT:
    case KFD_RESET_EVENT:
        return events_ioctl(number, arguments);
    default:
        return kfd_memory_ioctl(number, arguments);
    }
}
