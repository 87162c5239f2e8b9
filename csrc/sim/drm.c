/* A render node: the queries that libdrm makes of a device. Its buffers are in gem.c. */
#include "driver.h"

enum {
    INFO_ACCEL_WORKING = 0x00,
    INFO_HW_IP_INFO = 0x02,
    INFO_HW_IP_COUNT = 0x03,
    INFO_FIRMWARE_VERSION = 0x0e,
    INFO_VRAM_USAGE = 0x10,
    INFO_GTT_USAGE = 0x11,
    INFO_VRAM_AND_GTT_SIZES = 0x14,
    INFO_READ_REGISTER = 0x15,
    INFO_DEVICE = 0x16,
    INFO_VISIBLE_VRAM_USAGE = 0x17,
    INFO_HEAPS = 0x19,
    INFO_SENSOR = 0x1d,
};

enum { SENSOR_ENGINE_MHZ = 1, SENSOR_MEMORY_MHZ, SENSOR_MILLICELSIUS, SENSOR_BUSY_PERCENT, SENSOR_WATTS };

#define HW_IP_INFO_BYTES 32
#define MAX_REGISTERS 128

struct heap {
    u64 total_bytes, usable_bytes, used_bytes, largest_allocation_bytes;
};

/* A caller asks for the lengths first, then for the text. */
static void give_text(struct drm_text *out, const char *text)
{
    if (out->characters) {
        memcpy(pointer_to(out->characters), text, smaller(out->length, strlen(text)));
    }
    out->length = strlen(text);
}

static int get_version(struct drm_version *call)
{
    call->major = 3;
    call->minor = 57;
    call->patch = 0;
    give_text(&call->name, "amdgpu");
    give_text(&call->date, "0");
    give_text(&call->description, "AMD GPU, simulated by vgpu");
    return 0;
}

static u32 chip_family(u32 gfx_version)
{
    static const struct {
        u32 first_gfx_version, family;
    } families[] = {{120000, 152}, {110500, 150}, {110000, 145}, {100000, 143}};
    for (size_t i = 0; i < COUNT(families); i++) {
        if (gfx_version >= families[i].first_gfx_version) {
            return families[i].family;
        }
    }
    return 141;
}

static struct drm_device_info describe(const struct gpu *gpu)
{
    struct sensors sensors = sensors_read(this_machine(), gpu->pci_address);
    return (struct drm_device_info){.device_id = gpu->device_id,
                                    .external_revision = 1,
                                    .family = chip_family(gpu->gfx_version),
                                    .counter_khz = NS_PER_SECOND / 1000,
                                    .engine_khz = sensors.engine_mhz * 1000ULL,
                                    .memory_khz = sensors.memory_mhz * 1000ULL,
                                    .cus = gpu->cus,
                                    .flags = gpu->is_apu, /* AMDGPU_IDS_FLAGS_FUSION */
                                    .first_address = 2 * MIB,
                                    .last_address = 1ULL << 47,
                                    .address_alignment = PAGE_BYTES,
                                    .fragment_bytes = 2 * MIB,
                                    .gart_page_bytes = PAGE_BYTES};
}

static struct heap vram_heap(const struct machine *machine, const struct gpu *card)
{
    u64 total = 0;
    for (u32 gpu = 0; gpu < machine->gpu_count; gpu++) {
        total += strcmp(machine->gpus[gpu].pci_address, card->pci_address) == 0 ? machine->gpus[gpu].total_bytes : 0;
    }
    return (struct heap){total, total, books_card_bytes(machine, card->pci_address), total};
}

/* As in the kernel, no more is written than the answer has, however many bytes the caller names. */
static int give(const struct drm_info *call, const void *answer, size_t bytes)
{
    memcpy(pointer_to(call->answer), answer, smaller(call->answer_bytes, bytes));
    return 0;
}

static int give_u32(const struct drm_info *call, u32 answer)
{
    return give(call, &answer, sizeof answer);
}

static int give_u64(const struct drm_info *call, u64 answer)
{
    return give(call, &answer, sizeof answer);
}

static int give_zeros(const struct drm_info *call, size_t bytes)
{
    memset(pointer_to(call->answer), 0, smaller(call->answer_bytes, bytes));
    return 0;
}

static int give_sensor(const struct gpu *gpu, const struct drm_info *call)
{
    struct sensors sensors = sensors_read(this_machine(), gpu->pci_address);
    switch (call->selector) {
    case SENSOR_ENGINE_MHZ:
        return give_u32(call, sensors.engine_mhz);
    case SENSOR_MEMORY_MHZ:
        return give_u32(call, sensors.memory_mhz);
    case SENSOR_MILLICELSIUS:
        return give_u32(call, sensors.celsius * 1000);
    case SENSOR_BUSY_PERCENT:
        return give_u32(call, sensors.busy_percent);
    case SENSOR_WATTS:
        return give_u32(call, sensors.watts);
    default:
        return -EINVAL;
    }
}

static int get_info(const struct gpu *gpu, const struct drm_info *call)
{
    if (!call->answer || !call->answer_bytes) {
        return -EINVAL;
    }
    switch (call->query) {
    case INFO_ACCEL_WORKING:
    case INFO_HW_IP_COUNT:
        return give_u32(call, 1);
    case INFO_DEVICE: {
        struct drm_device_info device = describe(gpu);
        return give(call, &device, sizeof device);
    }
    case INFO_VRAM_USAGE:
    case INFO_VISIBLE_VRAM_USAGE:
        return give_u64(call, vram_heap(this_machine(), gpu).used_bytes);
    case INFO_GTT_USAGE:
        return give_u64(call, 0);
    case INFO_VRAM_AND_GTT_SIZES: {
        u64 total_bytes = vram_heap(this_machine(), gpu).total_bytes;
        const u64 sizes[3] = {total_bytes, total_bytes};
        return give(call, sizes, sizeof sizes);
    }
    case INFO_HEAPS: {
        struct heap vram = vram_heap(this_machine(), gpu);
        const struct heap heaps[3] = {vram, vram};
        return give(call, heaps, sizeof heaps);
    }
    case INFO_SENSOR:
        return give_sensor(gpu, call);
    case INFO_HW_IP_INFO:
        return give_zeros(call, HW_IP_INFO_BYTES);
    case INFO_FIRMWARE_VERSION:
        return give_u64(call, 0);
    case INFO_READ_REGISTER:
        return call->register_count > MAX_REGISTERS ? -EINVAL : give_zeros(call, call->register_count * sizeof(u32));
    default:
        return -EINVAL;
    }
}

int drm_ioctl(const struct device_file *file, u32 number, union arguments *arguments)
{
    switch (number) {
    case DRM_VERSION:
        return get_version(&arguments->drm_version);
    case DRM_GET_CLIENT:
        return 0;
    case DRM_INFO:
        return get_info(&this_machine()->gpus[file->gpu], &arguments->drm_info);
    default:
        return gem_ioctl(file, number, arguments);
    }
}
