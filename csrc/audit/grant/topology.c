#include "topology.h"

#define NODE_PATH "/sys/devices/virtual/kfd/kfd/topology/nodes/%lu/"
#define CARD_PATH "/sys/class/drm/renderD%lu/device/"

/* Unplugged GPUs can leave gaps in the numbering. */
enum { MAX_MISSING_NODES = 8, MAX_NODES = 1024 };

static int open_numbered(const struct library *library, const char *format, uint64_t number, int flags)
{
    char path[128];
    struct vgpu_text text = vgpu_text_in(path, sizeof path);
    vgpu_text_format(&text, format, number);
    return library_open(library, path, flags);
}

static int read_numbered(const struct library *library, const char *format, uint64_t number, char *content,
                         size_t capacity)
{
    int fd = open_numbered(library, format, number, OPEN_READ);
    if (fd < 0)
        return fd;
    long length = sys_call(NR_READ, fd, (long)content, (long)capacity - 1, 0);
    sys_close(fd);
    content[length < 0 ? 0 : length] = '\0';
    return (int)length;
}

static bool read_number(const struct library *library, const char *format, uint64_t number, uint64_t *value)
{
    char content[32] = "";
    const char *cursor = content;
    return read_numbered(library, format, number, content, sizeof content) > 0 && vgpu_take_number(&cursor, 10, value);
}

/* From lines of "key decimal". `key` ends in the space. 0 if it is absent. */
static uint64_t property(const char *line, const char *key)
{
    uint64_t value = 0;
    while (*line) {
        const char *cursor = vgpu_after(line, key);
        if (cursor && vgpu_take_number(&cursor, 10, &value))
            break;
        while (*line && *line++ != '\n')
            continue;
    }
    return value;
}

/* O_PATH, because really opening a render node wakes its GPU. A device cgroup denies the sysfs files as well. */
static bool has_render_node(const struct library *library, uint32_t minor)
{
    int fd = open_numbered(library, "/dev/dri/renderD%lu", minor, OPEN_PATH_ONLY);
    if (fd >= 0)
        sys_close(fd);
    return fd != -ERR_NOENT && fd != -ERR_PERM;
}

bool topology_stat_render_node(const struct library *library, const struct gpu_node *node, struct sys_stat *status)
{
    int fd = open_numbered(library, "/dev/dri/renderD%lu", node->render_minor, OPEN_PATH_ONLY);
    if (fd < 0)
        return false;
    int result = sys_fstat(fd, status);
    sys_close(fd);
    return result == 0;
}

static bool describe(const char *properties, struct gpu_node *node)
{
    uint64_t simds_per_cu = property(properties, "simd_per_cu "), xcd_count = property(properties, "num_xcc ");
    node->render_minor = (uint32_t)property(properties, "drm_render_minor ");
    node->pci_domain = (uint32_t)property(properties, "domain ");
    node->pci_location = (uint32_t)property(properties, "location_id ");
    node->unique_id = property(properties, "unique_id ");
    node->geometry = (struct vgpu_geometry){
        .cu_count =
            simds_per_cu ? (uint32_t)min_u64(property(properties, "simd_count ") / simds_per_cu, VGPU_MASK_BITS) : 0,
        .xcd_count = xcd_count ? (uint32_t)min_u64(xcd_count, VGPU_MASK_BITS) : 1,
        .paired = property(properties, "gfx_target_version ") >= 100000,
    };
    return node->geometry.cu_count;
}

uint32_t topology_read(const struct library *library, struct gpu_node *nodes, uint32_t capacity)
{
    uint32_t count = 0;
    for (uint32_t number = 0, missing = 0; number < MAX_NODES && missing < MAX_MISSING_NODES && count < capacity;
         number++) {
        char properties[PAGE_BYTES];
        properties[0] = '\0';
        int result = read_numbered(library, NODE_PATH "properties", number, properties, sizeof properties);
        missing = result == -ERR_NOENT ? missing + 1 : 0;
        struct gpu_node node = {.node = number};
        uint64_t gpu_id;
        if (result > 0 && describe(properties, &node) && read_number(library, NODE_PATH "gpu_id", number, &gpu_id) &&
            gpu_id && has_render_node(library, node.render_minor)) {
            node.gpu_id = (uint32_t)gpu_id;
            nodes[count++] = node;
        }
    }
    return count;
}

uint64_t topology_memory_bytes(const struct library *library, const struct gpu_node *node)
{
    char bank[512] = "";
    read_numbered(library, NODE_PATH "mem_banks/0/properties", node->node, bank, sizeof bank);
    return property(bank, "size_in_bytes ");
}

bool topology_is_whole_card(const struct library *library, const struct gpu_node *node, uint64_t node_bytes)
{
    uint64_t card_bytes;
    return node_bytes && read_number(library, CARD_PATH "mem_info_vram_total", node->render_minor, &card_bytes) &&
           card_bytes >= node_bytes && card_bytes - node_bytes <= node_bytes / 100;
}

uint64_t topology_card_free_bytes(const struct library *library, const struct gpu_node *node)
{
    uint64_t total_bytes, used_bytes;
    if (!read_number(library, CARD_PATH "mem_info_vram_total", node->render_minor, &total_bytes) ||
        !read_number(library, CARD_PATH "mem_info_vram_used", node->render_minor, &used_bytes))
        return UINT64_MAX;
    return subtract_or_zero(total_bytes, used_bytes);
}
