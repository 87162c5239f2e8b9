/* AMD SMI knows a GPU by a handle, so it is enough to hook the functions that hand those out, and the figures. */
#include "hooks.h"
#include "loader/patch.h"
#include "smi.h"

enum { AMDSMI_NOT_FOUND = 31, AMDSMI_INSUFFICIENT_SIZE = 41, AMDSMI_GPU = 1 };

/* CPUs and network cards stay listed, after the GPUs. */
enum { AFTER_GPUS = UNLISTED + 1 };

/* Room for the largest answer of any release that is asked for below. */
enum { ANSWER_BYTES = 2048 };

struct handles {
    uint32_t count;
    word list[MAX_GPU_NODES];
};

static bool is_gpu(const struct library *library, word processor)
{
    int (*get_type)(word, int *) = library->helpers[AMDSMI_PROCESSOR_TYPE];
    int type = 0;
    return get_type(processor, &type) == SMI_SUCCESS && type == AMDSMI_GPU;
}

static uint64_t pci_id_of(const struct library *library, word gpu)
{
    int (*get_pci_id)(word, uint64_t *) = library->helpers[AMDSMI_PCI_ID];
    uint64_t pci_id;
    return get_pci_id(gpu, &pci_id) == SMI_SUCCESS ? pci_id : UINT64_MAX;
}

static uint32_t position_of(const struct library *library, word processor)
{
    return is_gpu(library, processor) ? smi_gpu_at(library, pci_id_of(library, processor)).position : AFTER_GPUS;
}

static int read_sockets(const struct library *library, struct handles *sockets)
{
    int (*get_sockets)(uint32_t *, word *) = library->helpers[AMDSMI_SOCKETS];
    sockets->count = COUNT_OF(sockets->list);
    return get_sockets(&sockets->count, sockets->list);
}

static void read_processors(const struct library *library, word socket, struct handles *processors)
{
    int (*get_processors)(word, uint32_t *, word *) = library->helpers[AMDSMI_PROCESSORS];
    processors->count = COUNT_OF(processors->list);
    if (get_processors(socket, &processors->count, processors->list) != SMI_SUCCESS)
        processors->count = 0;
}

/* As the library does: with no array, the count alone; otherwise as many as fit. */
static int hand_out(const struct smi_list *list, uint32_t *count, word *handles)
{
    *count = handles ? (uint32_t)min_u64(*count, list->count) : list->count;
    for (uint32_t i = 0; handles && i < *count; i++)
        handles[i] = list->devices[i];
    return SMI_SUCCESS;
}

/* A socket is a card, and holds its partitions. It stands where the first of them does. */
static uint32_t position_of_socket(const struct library *library, word socket)
{
    struct handles processors;
    read_processors(library, socket, &processors);
    uint32_t first = processors.count ? UNLISTED : AFTER_GPUS;
    for (uint32_t i = 0; i < processors.count; i++) {
        uint32_t position = position_of(library, processors.list[i]);
        if (position != UNLISTED && (first == UNLISTED || position < first))
            first = position;
    }
    return first;
}

static int list_sockets(uint32_t *count, word *handles, SITE_AFTER_2)
{
    struct handles sockets;
    if (!count || !smi_shows_slice(site, __builtin_return_address(0)) ||
        read_sockets(site->library, &sockets) != SMI_SUCCESS)
        return smi_call(site, (word)count, (word)handles, 0, 0, 0);
    struct smi_list list = {0};
    for (uint32_t i = 0; i < sockets.count; i++)
        smi_list_add(&list, sockets.list[i], position_of_socket(site->library, sockets.list[i]));
    return hand_out(&list, count, handles);
}

/* False, and nothing is handed out, if there is no GPU among them. A CPU can have more cores than `all` holds. */
static bool hand_out_gpus(const struct library *library, const struct handles *all, uint32_t *count, word *handles)
{
    struct smi_list list = {0};
    bool has_gpu = false;
    for (uint32_t i = 0; i < all->count; i++) {
        uint32_t position = position_of(library, all->list[i]);
        has_gpu |= position != AFTER_GPUS;
        smi_list_add(&list, all->list[i], position);
    }
    return has_gpu && hand_out(&list, count, handles) == SMI_SUCCESS;
}

static int list_processors(word socket, uint32_t *count, word *handles, SITE_AFTER_3)
{
    if (count && smi_shows_slice(site, __builtin_return_address(0))) {
        struct handles all;
        read_processors(site->library, socket, &all);
        if (hand_out_gpus(site->library, &all, count, handles))
            return SMI_SUCCESS;
    }
    return smi_call(site, socket, (word)count, (word)handles, 0, 0);
}

static int list_processors_of_type(word socket, word type, word *handles, uint32_t *count, SITE_AFTER_4)
{
    if (count && smi_shows_slice(site, __builtin_return_address(0))) {
        struct handles all = {.count = COUNT_OF(all.list)};
        if (smi_call(site, socket, type, (word)all.list, (word)&all.count, 0) == SMI_SUCCESS &&
            hand_out_gpus(site->library, &all, count, handles))
            return SMI_SUCCESS;
    }
    return smi_call(site, socket, type, (word)handles, (word)count, 0);
}

static int find_by_address(word address, word *processor, SITE_AFTER_2)
{
    int status = smi_call(site, address, (word)processor, 0, 0, 0);
    if (status != SMI_SUCCESS || !smi_shows_slice(site, __builtin_return_address(0)) ||
        position_of(site->library, *processor) != UNLISTED)
        return status;
    *processor = 0;
    return AMDSMI_NOT_FOUND;
}

/* The answer starts as `struct handles` does; only the array's length differs between releases. */
static int list_nearest(word gpu, word link_type, struct handles *nearest, SITE_AFTER_3)
{
    int status = smi_call(site, gpu, link_type, (word)nearest, 0, 0);
    if (status != SMI_SUCCESS || !smi_shows_slice(site, __builtin_return_address(0)))
        return status;
    uint32_t kept = 0;
    for (uint32_t i = 0; i < nearest->count; i++)
        if (position_of(site->library, nearest->list[i]) != UNLISTED)
            nearest->list[kept++] = nearest->list[i];
    nearest->count = kept;
    return status;
}

/* The one function that gives indices. They count the machine's GPUs, socket by socket. */
static int process_gpus(word pid, uint32_t *indices, uint32_t *count, SITE_AFTER_3)
{
    struct handles sockets, processors;
    if (!indices || !count || !smi_shows_slice(site, __builtin_return_address(0)) ||
        read_sockets(site->library, &sockets) != SMI_SUCCESS)
        return smi_call(site, pid, (word)indices, (word)count, 0, 0);
    struct smi_list list = {0};
    for (uint32_t socket = 0, index = 0; socket < sockets.count; socket++) {
        read_processors(site->library, sockets.list[socket], &processors);
        for (uint32_t i = 0; i < processors.count; i++)
            if (is_gpu(site->library, processors.list[i]))
                smi_list_add(&list, index++, position_of(site->library, processors.list[i]));
    }
    return smi_process_gpus(site, &list, pid, indices, count, AMDSMI_INSUFFICIENT_SIZE);
}

struct enumeration_info {
    uint32_t render_minor, card_minor, hsa_node, hip_index;
};

/* PyTorch finds a device's handle by `hip_index`, which it takes to count after ROCR_VISIBLE_DEVICES. */
static int enumeration_info(word gpu, struct enumeration_info *info, SITE_AFTER_2)
{
    int status = smi_call(site, gpu, (word)info, 0, 0, 0);
    if (status == SMI_SUCCESS && smi_shows_slice(site, __builtin_return_address(0))) {
        uint32_t position = position_of(site->library, gpu);
        info->hip_index = position < UNLISTED ? position : UINT32_MAX;
    }
    return status;
}

/* The hook's detail is true for the total, and false for the use. */
static int memory_figure(word gpu, word type, uint64_t *bytes, SITE_AFTER_3)
{
    const struct library *library = site->library;
    int status = smi_call(site, gpu, type, (word)bytes, 0, 0);
    if (status == SMI_SUCCESS && bytes && smi_is_vram(type) && smi_shows_slice(site, __builtin_return_address(0)))
        *bytes = (site->detail ? smi_total_bytes : smi_used_bytes)(library, pci_id_of(library, gpu), *bytes);
    return status;
}

struct vram_usage {
    uint32_t total_mib, used_mib;
};

static int vram_usage(word gpu, struct vram_usage *usage, SITE_AFTER_2)
{
    int status = smi_call(site, gpu, (word)usage, 0, 0, 0);
    if (status == SMI_SUCCESS && usage && smi_shows_slice(site, __builtin_return_address(0))) {
        uint64_t pci_id = pci_id_of(site->library, gpu);
        usage->total_mib = (uint32_t)(smi_total_bytes(site->library, pci_id, usage->total_mib * MIB) / MIB);
        usage->used_mib = (uint32_t)(smi_used_bytes(site->library, pci_id, usage->used_mib * MIB) / MIB);
    }
    return status;
}

/* The next two answers have strings in front whose lengths changed between releases, and distributions number the
 * library as they like. So the same question is put again with a zeroed buffer, which shows what this release fills. */
static int vram_info(word gpu, uint64_t *info, SITE_AFTER_2)
{
    enum { SIZE_BEFORE_ROCM_7 = 8 / sizeof(uint64_t), SIZE_SINCE_ROCM_7 = 264 / sizeof(uint64_t) };
    uint64_t trial[ANSWER_BYTES / sizeof(uint64_t)] = {0};
    int status = smi_call(site, gpu, (word)info, 0, 0, 0);
    if (status != SMI_SUCCESS || !smi_shows_slice(site, __builtin_return_address(0)) ||
        smi_call(site, gpu, (word)trial, 0, 0, 0) != SMI_SUCCESS)
        return status;
    size_t at = trial[SIZE_SINCE_ROCM_7] ? SIZE_SINCE_ROCM_7 : SIZE_BEFORE_ROCM_7;
    /* Where the size is unknown, the older place holds letters of the vendor's name, or nothing. */
    if (trial[at] && trial[at] <= UINT32_MAX)
        info[at] = smi_total_bytes(site->library, pci_id_of(site->library, gpu), trial[at] * MIB) / MIB;
    return status;
}

static int asic_info(word gpu, uint32_t *info, SITE_AFTER_2)
{
    /* The count follows two strings: of 256 and 256 bytes, 256 and 32, or 64 and 32. Before ROCm 6.3 there is none. */
    static const uint16_t count_offsets[] = {792, 568, 376};
    uint32_t trial[ANSWER_BYTES / sizeof(uint32_t)] __attribute__((aligned(8))) = {0};
    const void *caller = __builtin_return_address(0);
    int status = smi_call(site, gpu, (word)info, 0, 0, 0);
    if (status != SMI_SUCCESS || !smi_shows_slice(site, caller))
        return status;
    uint64_t pci_id = pci_id_of(site->library, gpu);
    uint32_t card_cus = smi_gpu_at(site->library, pci_id).card_cus, cus = smi_cu_count(site->library, pci_id, caller);
    if (cus == card_cus || smi_call(site, gpu, (word)trial, 0, 0, 0) != SMI_SUCCESS)
        return status;
    for (size_t i = 0; i < COUNT_OF(count_offsets); i++) {
        size_t at = count_offsets[i] / sizeof(uint32_t);
        if (trial[at] >= card_cus && trial[at] <= VGPU_MASK_BITS) {
            info[at] = cus;
            break;
        }
    }
    return status;
}

void hook_amd_smi(struct library *library, struct image *image)
{
    const struct hook hooks[] = {
        {"amdsmi_get_socket_handles", list_sockets, 0},
        {"amdsmi_get_processor_handles", list_processors, 0},
        {"amdsmi_get_processor_handles_by_type", list_processors_of_type, 0},
        {"amdsmi_get_processor_handle_from_bdf", find_by_address, 0},
        {"amdsmi_get_link_topology_nearest", list_nearest, 0},
        {"amdsmi_get_gpu_compute_process_gpus", process_gpus, 0},
        {"amdsmi_get_gpu_enumeration_info", enumeration_info, 0},
        {"amdsmi_get_gpu_memory_total", memory_figure, true},
        {"amdsmi_get_gpu_memory_usage", memory_figure, false},
        {"amdsmi_get_gpu_vram_usage", vram_usage, 0},
        {"amdsmi_get_gpu_vram_info", vram_info, 0},
        {"amdsmi_get_gpu_asic_info", asic_info, 0},
    };
    void **helpers = library->helpers;
    helpers[AMDSMI_SOCKETS] = image_function(image, "amdsmi_get_socket_handles");
    helpers[AMDSMI_PROCESSORS] = image_function(image, "amdsmi_get_processor_handles");
    helpers[AMDSMI_PROCESSOR_TYPE] = image_function(image, "amdsmi_get_processor_type");
    helpers[AMDSMI_PCI_ID] = image_function(image, "amdsmi_get_gpu_bdf_id");
    if (helpers[AMDSMI_SOCKETS] && helpers[AMDSMI_PROCESSORS] && helpers[AMDSMI_PROCESSOR_TYPE] &&
        helpers[AMDSMI_PCI_ID])
        patch_exports(library, image, hooks, COUNT_OF(hooks));
}
