/* The GPUs that this process can open, in the order in which ROCr counts them. */
#ifndef VGPU_TOPOLOGY_H
#define VGPU_TOPOLOGY_H

#include "loader/library.h"

struct gpu_node {
    uint64_t unique_id;
    uint32_t node, gpu_id, render_minor, pci_domain, pci_location;
    struct vgpu_geometry geometry;
};

/* Files are opened as `library` would open them. Returns how many of `nodes` were filled. */
uint32_t topology_read(const struct library *library, struct gpu_node *nodes, uint32_t capacity);

bool topology_stat_render_node(const struct library *library, const struct gpu_node *node, struct sys_stat *status);

/* The size of the GPU's memory, or 0 if that is unknown. */
uint64_t topology_memory_bytes(const struct library *library, const struct gpu_node *node);

/* Whether DRM's memory figures describe this GPU. On an APU or a partition they do not. */
bool topology_is_whole_card(const struct library *library, const struct gpu_node *node, uint64_t node_bytes);

/* What the card has left by DRM's count, which unlike KFD's includes graphics. UINT64_MAX if unknown. */
uint64_t topology_card_free_bytes(const struct library *library, const struct gpu_node *node);

#endif
