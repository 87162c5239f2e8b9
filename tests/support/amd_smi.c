/* Stands in for libamd_smi, which no package source of the tests has. Like it, it reads sysfs. A processor handle is
 * the text of a PCI address. */
#include <inttypes.h>
#include <stdio.h>

static int read_figure(const char *address, const char *name, uint64_t *bytes)
{
    char path[128];
    snprintf(path, sizeof path, "/sys/bus/pci/devices/%s/mem_info_vram_%s", address, name);
    FILE *file = fopen(path, "r");
    if (!file)
        return 1;
    int count = fscanf(file, "%" SCNu64, bytes);
    fclose(file);
    return count != 1;
}

int amdsmi_init(uint64_t flags)
{
    return 0;
}

int amdsmi_get_gpu_bdf_id(const char *address, uint64_t *id)
{
    unsigned domain, bus, device, function;
    if (sscanf(address, "%x:%x:%x.%x", &domain, &bus, &device, &function) != 4)
        return 1;
    *id = (uint64_t)domain << 32 | bus << 8 | device << 3 | function;
    return 0;
}

int amdsmi_get_gpu_memory_total(const char *address, int type, uint64_t *bytes)
{
    return read_figure(address, "total", bytes);
}

int amdsmi_get_gpu_memory_usage(const char *address, int type, uint64_t *bytes)
{
    return read_figure(address, "used", bytes);
}

int amdsmi_get_gpu_vram_usage(const char *address, uint32_t *total_and_used_mib)
{
    uint64_t total_bytes, used_bytes;
    if (read_figure(address, "total", &total_bytes) || read_figure(address, "used", &used_bytes))
        return 1;
    total_and_used_mib[0] = total_bytes >> 20;
    total_and_used_mib[1] = used_bytes >> 20;
    return 0;
}
