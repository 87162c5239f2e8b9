/* The SMI libraries, from which vLLM, PyTorch and monitors learn about GPUs. They list every GPU of the machine by PCI
 * address, whatever ROCR_VISIBLE_DEVICES says. The hooks make them list the GPUs that HSA lists, in its order. */
#ifndef VGPU_SMI_H
#define VGPU_SMI_H

#include "grant/process.h"

enum { SMI_SUCCESS = 0 };

/* A GPU as the slice has it. */
struct smi_gpu {
    uint32_t position; /* or UNLISTED */
    uint32_t card_cus;
    uint64_t limit_bytes;
};

/* False if the call goes through unchanged. That is so for the libraries' calls to themselves, which count on the
 * machine's numbering, and where the slice's settings are wrong. `caller` is the hook's return address. */
bool smi_shows_slice(const struct site *site, const void *caller);

/* Calls the hooked function so that a tail call inside it still counts as the library's own. */
static inline int smi_call(const struct site *site, word a, word b, word c, word d, word e)
{
    int status = call_real(site, a, b, c, d, e);
    __asm__ volatile("" : "+r"(status));
    return status;
}

/* These know a GPU by SMI's PCI id. */
struct smi_gpu smi_gpu_at(const struct library *library, uint64_t pci_id);
uint32_t smi_cu_count(const struct library *library, uint64_t pci_id, const void *caller);

/* Each gives the slice's figure in place of the card's. */
uint64_t smi_total_bytes(const struct library *library, uint64_t pci_id, uint64_t card_bytes);
uint64_t smi_used_bytes(const struct library *library, uint64_t pci_id, uint64_t card_used_bytes);

static inline bool smi_is_vram(word memory_type)
{
    enum { VRAM = 0, VISIBLE_VRAM = 1 };
    return (uint32_t)memory_type == VRAM || (uint32_t)memory_type == VISIBLE_VRAM;
}

/* Devices, as indices or handles, sorted by their position in the slice. */
struct smi_list {
    uint32_t count;
    uint16_t positions[MAX_GPU_NODES];
    word devices[MAX_GPU_NODES];
};

/* Leaves out a device that is UNLISTED. Equal positions keep their order. */
void smi_list_add(struct smi_list *list, word device, uint32_t position);

/* The list's length if the device is not in it. */
uint32_t smi_list_find(const struct smi_list *list, word device);

/* Serves a query for the GPUs that a process uses. `listed` holds the library's own indices. */
int smi_process_gpus(const struct site *site, const struct smi_list *listed, word pid, uint32_t *indices,
                     uint32_t *count, int too_small_status);

#endif
