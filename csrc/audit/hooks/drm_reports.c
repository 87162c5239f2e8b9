/* libdrm's memory query, by which monitors such as nvtop draw a GPU's use. Graphics drivers ask it too. They are not
 * limited, so they must see the card. They are libraries, so only a program's own calls are corrected. */
#include "hooks.h"
#include "loader/objects.h"
#include "loader/patch.h"
#include "memory/budget.h"
#include "size.h"

enum { INFO_MEMORY = 0x19 };

/* The answer has one for VRAM, one for the part of it that the CPU can reach, and one for host memory. */
struct heap {
    uint64_t total_bytes, usable_bytes, used_bytes, largest_bytes;
};

static struct gpu *gpu_behind(const struct library *library, int fd)
{
    struct sys_stat opened, node;
    if (sys_fstat(fd, &opened) < 0)
        return NULL;
    for (struct gpu *gpu = process.gpus; gpu < process.gpus + process.gpu_count; gpu++)
        if (gpu->is_granted && topology_stat_render_node(library, &gpu->node, &node) && node.device == opened.device &&
            node.inode == opened.inode)
            return gpu;
    return NULL;
}

static void report_heaps(struct gpu *gpu, struct heap *vram)
{
    uint64_t limit_bytes = budget_limit_bytes(gpu);
    if (limit_bytes == VGPU_UNLIMITED)
        return;
    uint64_t used_bytes = min_u64(budget_used_bytes(gpu), limit_bytes);
    for (struct heap *heap = vram; heap < vram + 2; heap++)
        *heap = (struct heap){min_u64(heap->total_bytes, limit_bytes), min_u64(heap->usable_bytes, limit_bytes),
                              min_u64(heap->used_bytes, used_bytes), min_u64(heap->largest_bytes, limit_bytes)};
}

static int query_info(word device, unsigned query, unsigned bytes, struct heap *heaps, SITE_AFTER_4)
{
    int status = call_real(site, device, query, bytes, (word)heaps, 0);
    if (status || query != INFO_MEMORY || bytes < 2 * sizeof *heaps)
        return status;
    const char *path = objects_path_at(__builtin_return_address(0));
    const struct library *opener = library_that_opens(site->library);
    int fd = ((int (*)(word))site->library->helpers[AMDGPU_DEVICE_FD])(device);
    if (!path || *path || !process_watch(opener))
        return status;
    struct gpu *gpu = gpu_behind(opener, fd);
    if (gpu)
        report_heaps(gpu, heaps);
    process_unwatch();
    return status;
}

void hook_drm_reports(struct library *library, struct image *image)
{
    if ((library->helpers[AMDGPU_DEVICE_FD] = image_function(image, "amdgpu_device_get_fd")))
        patch_exports(library, image, &(struct hook){"amdgpu_query_info", query_info, 0}, 1);
}
