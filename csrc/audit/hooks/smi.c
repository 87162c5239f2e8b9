#include "smi.h"

#include "cu_count.h"
#include "memory/budget.h"
#include "size.h"

bool smi_shows_slice(const struct site *site, const void *caller)
{
    if (library_is_smi_or_shim_at(caller) || !process_watch(site->library))
        return false;
    process_unwatch();
    return true;
}

/* If this gives a GPU, call process_unwatch. */
static struct gpu *watch_gpu(const struct library *library, uint64_t pci_id)
{
    if (!process_watch(library))
        return NULL;
    /* SMI has the partition in bits 28 to 31; KFD has it in place of the PCI function. */
    struct gpu *gpu = process_gpu_at((uint32_t)(pci_id >> 32), (uint32_t)((pci_id & 0xffff) | (pci_id >> 28 & 0xf)));
    if (!gpu)
        process_unwatch();
    return gpu;
}

struct smi_gpu smi_gpu_at(const struct library *library, uint64_t pci_id)
{
    const struct gpu *gpu = watch_gpu(library, pci_id);
    if (!gpu)
        return (struct smi_gpu){.position = UNLISTED, .limit_bytes = VGPU_UNLIMITED};
    struct smi_gpu found = {gpu->position, gpu->node.geometry.cu_count, budget_limit_bytes(gpu)};
    process_unwatch();
    return found;
}

uint32_t smi_cu_count(const struct library *library, uint64_t pci_id, const void *caller)
{
    const struct gpu *gpu = watch_gpu(library, pci_id);
    if (!gpu)
        return 0;
    uint32_t count = gpu->is_masked ? cu_count_for(gpu, caller) : gpu->node.geometry.cu_count;
    process_unwatch();
    return count;
}

uint64_t smi_total_bytes(const struct library *library, uint64_t pci_id, uint64_t card_bytes)
{
    return min_u64(card_bytes, smi_gpu_at(library, pci_id).limit_bytes);
}

/* The card's own figure is a bound too: managed memory is charged while it is still in host memory. */
uint64_t smi_used_bytes(const struct library *library, uint64_t pci_id, uint64_t card_used_bytes)
{
    struct gpu *gpu = watch_gpu(library, pci_id);
    if (!gpu)
        return card_used_bytes;
    uint64_t limit_bytes = budget_limit_bytes(gpu);
    uint64_t used_bytes = limit_bytes == VGPU_UNLIMITED ? limit_bytes : min_u64(budget_used_bytes(gpu), limit_bytes);
    process_unwatch();
    return min_u64(card_used_bytes, used_bytes);
}

void smi_list_add(struct smi_list *list, word device, uint32_t position)
{
    if (position == UNLISTED || list->count == COUNT_OF(list->devices))
        return;
    uint32_t index = list->count++;
    for (; index && list->positions[index - 1] > position; index--) {
        list->positions[index] = list->positions[index - 1];
        list->devices[index] = list->devices[index - 1];
    }
    list->positions[index] = (uint16_t)position;
    list->devices[index] = device;
}

uint32_t smi_list_find(const struct smi_list *list, word device)
{
    uint32_t index = 0;
    while (index < list->count && list->devices[index] != device)
        index++;
    return index;
}

int smi_process_gpus(const struct site *site, const struct smi_list *listed, word pid, uint32_t *indices,
                     uint32_t *count, int too_small_status)
{
    uint32_t all[MAX_GPU_NODES], all_count = COUNT_OF(all), found = 0;
    int status = smi_call(site, pid, (word)all, (word)&all_count, 0, 0);
    if (status != SMI_SUCCESS)
        return status;
    for (uint32_t i = 0; i < all_count; i++) {
        uint32_t index = smi_list_find(listed, all[i]);
        if (index == listed->count)
            continue;
        if (indices && found == *count)
            return too_small_status;
        if (indices)
            indices[found] = index;
        found++;
    }
    *count = found;
    return status;
}
