/* The SMI libraries, from which vLLM and others size themselves. They list every GPU of the machine, in their own
 * order, so a GPU is known by its PCI address. Those outside the slice are reported as they are. */
#include "hooks.h"
#include "loader/patch.h"
#include "memory/budget.h"
#include "size.h"

enum { SMI_SUCCESS = 0, SMI_VRAM = 0, SMI_VISIBLE_VRAM = 1 };

struct figures {
    uint64_t limit_bytes, used_bytes;
};

/* False if the slice does not limit this device. The hook's detail is the helper that gives its PCI address. */
static bool slice_figures(const struct site *site, word device, struct figures *figures)
{
    int (*get_pci_id)(word, uint64_t *) = site->library->helpers[site->detail];
    uint64_t id = 0;
    if (!get_pci_id || get_pci_id(device, &id) != SMI_SUCCESS || !process_watch(site->library))
        return false;
    /* SMI has the partition in bits 28 to 31; KFD has it in place of the PCI function. */
    struct gpu *gpu = process_gpu_at((uint32_t)(id >> 32), (uint32_t)((id & 0xffff) | (id >> 28 & 0xf)));
    bool is_limited = gpu && (figures->limit_bytes = budget_limit_bytes(gpu)) != VGPU_UNLIMITED;
    if (is_limited)
        figures->used_bytes = min_u64(budget_used_bytes(gpu), figures->limit_bytes);
    process_unwatch();
    return is_limited;
}

static bool is_vram(int type)
{
    return type == SMI_VRAM || type == SMI_VISIBLE_VRAM;
}

static int memory_total(word device, int type, uint64_t *total_bytes, SITE_AFTER_3)
{
    int status = call_real(site, device, (word)type, (word)total_bytes, 0, 0);
    struct figures figures;
    if (status == SMI_SUCCESS && total_bytes && is_vram(type) && slice_figures(site, device, &figures))
        *total_bytes = min_u64(*total_bytes, figures.limit_bytes);
    return status;
}

/* The card's own figure is a bound too: managed memory is charged while it is still in host memory. */
static int memory_used(word device, int type, uint64_t *used_bytes, SITE_AFTER_3)
{
    int status = call_real(site, device, (word)type, (word)used_bytes, 0, 0);
    struct figures figures;
    if (status == SMI_SUCCESS && used_bytes && is_vram(type) && slice_figures(site, device, &figures))
        *used_bytes = min_u64(*used_bytes, figures.used_bytes);
    return status;
}

struct vram_usage {
    uint32_t total_mib, used_mib;
};

static int vram_usage(word device, struct vram_usage *usage, SITE_AFTER_2)
{
    int status = call_real(site, device, (word)usage, 0, 0, 0);
    struct figures figures;
    if (status == SMI_SUCCESS && usage && slice_figures(site, device, &figures)) {
        usage->total_mib = (uint32_t)min_u64(usage->total_mib, figures.limit_bytes / MIB);
        usage->used_mib = (uint32_t)min_u64(usage->used_mib, figures.used_bytes / MIB);
    }
    return status;
}

void hook_smi(struct library *library, struct image *image)
{
    const struct hook hooks[] = {
        {"rsmi_dev_memory_total_get", memory_total, RSMI_PCI_ID},
        {"rsmi_dev_memory_usage_get", memory_used, RSMI_PCI_ID},
        {"amdsmi_get_gpu_memory_total", memory_total, AMDSMI_PCI_ID},
        {"amdsmi_get_gpu_memory_usage", memory_used, AMDSMI_PCI_ID},
        {"amdsmi_get_gpu_vram_usage", vram_usage, AMDSMI_PCI_ID},
    };
    library->helpers[RSMI_PCI_ID] = image_function(image, "rsmi_dev_pci_id_get");
    library->helpers[AMDSMI_PCI_ID] = image_function(image, "amdsmi_get_gpu_bdf_id");
    patch_exports(library, image, hooks, COUNT_OF(hooks));
}
