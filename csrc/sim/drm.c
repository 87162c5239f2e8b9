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
};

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
    return (struct drm_device_info){.device_id = gpu->device_id,
                                    .external_revision = 1,
                                    .family = chip_family(gpu->gfx_version),
                                    .counter_khz = NS_PER_SECOND / 1000,
                                    .cus = gpu->cus,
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

static int get_info(const struct gpu *gpu, const struct drm_info *call)
{
    union {
        u64 numbers[3];
        struct heap heaps[3];
        struct drm_device_info device;
    } answer;
    memset(&answer, 0, sizeof answer);
    if (!call->answer || !call->answer_bytes) {
        return -EINVAL;
    }
    switch (call->query) {
    case INFO_ACCEL_WORKING:
    case INFO_HW_IP_COUNT:
        answer.numbers[0] = 1;
        break;
    case INFO_DEVICE:
        answer.device = describe(gpu);
        break;
    case INFO_VRAM_USAGE:
    case INFO_VISIBLE_VRAM_USAGE:
        answer.numbers[0] = vram_heap(this_machine(), gpu).used_bytes;
        break;
    case INFO_VRAM_AND_GTT_SIZES:
        answer.numbers[0] = answer.numbers[1] = vram_heap(this_machine(), gpu).total_bytes;
        break;
    case INFO_HEAPS:
        answer.heaps[0] = answer.heaps[1] = vram_heap(this_machine(), gpu);
        break;
    case INFO_HW_IP_INFO:
    case INFO_FIRMWARE_VERSION:
    case INFO_GTT_USAGE:
    case INFO_READ_REGISTER:
        break;
    default:
        return -EINVAL;
    }
    memset(pointer_to(call->answer), 0, call->answer_bytes);
    memcpy(pointer_to(call->answer), &answer, smaller(call->answer_bytes, sizeof answer));
    return 0;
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
