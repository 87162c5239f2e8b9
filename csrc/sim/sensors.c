/* What a card measures of itself. No GPU code runs, so only whether it is busy ever changes. */
#include "books.h"

#define BUSY_WINDOW_NS 200000000ULL
#define NOT_MEASURED 0xff

/* The kernel's gpu_metrics, in its version 1.3. AMD SMI takes activity, power and clocks from it. */
struct metrics {
    u16 bytes;
    u8 format, content;
    u16 edge_celsius, hotspot_celsius, memory_celsius, regulator_celsius[3];
    u16 busy_percent, memory_busy_percent, video_busy_percent, watts;
    u64 energy, time_ns;
    u16 average_engine_mhz, average_soc_mhz, average_memory_mhz, average_video_mhz[4];
    u16 engine_mhz, soc_mhz, memory_mhz, video_mhz[4];
    u32 throttling;
    u64 unused[6];
};
_Static_assert(sizeof(struct metrics) == METRICS_BYTES, "the kernel's size");

/* A card counts as fully busy for a moment after each packet. */
static bool is_busy(const struct machine *machine, const char *pci_address)
{
    for (u32 gpu = 0; gpu < machine->gpu_count; gpu++) {
        u64 last_packet_ns = LOAD(&machine->books->gpus[gpu].last_packet_ns);
        if (strcmp(machine->gpus[gpu].pci_address, pci_address) == 0 && now_ns() - last_packet_ns < BUSY_WINDOW_NS) {
            return true;
        }
    }
    return false;
}

/* vgpu.simulator writes the same constants into hwmon and the topology. */
struct sensors sensors_read(const struct machine *machine, const char *pci_address)
{
    return (struct sensors){.busy_percent = is_busy(machine, pci_address) ? 100 : 0,
                            .celsius = 40,
                            .watts = 100,
                            .engine_mhz = 2100,
                            .memory_mhz = 1300};
}

size_t sensors_write_metrics(const struct machine *machine, const char *pci_address, char contents[METRICS_BYTES])
{
    struct sensors sensors = sensors_read(machine, pci_address);
    struct metrics metrics;
    memset(&metrics, NOT_MEASURED, sizeof metrics);
    metrics.bytes = sizeof metrics;
    metrics.format = 1;
    metrics.content = 3;
    metrics.edge_celsius = metrics.hotspot_celsius = metrics.memory_celsius = (u16)sensors.celsius;
    metrics.busy_percent = metrics.memory_busy_percent = (u16)sensors.busy_percent;
    metrics.watts = (u16)sensors.watts;
    metrics.engine_mhz = metrics.average_engine_mhz = (u16)sensors.engine_mhz;
    metrics.memory_mhz = metrics.average_memory_mhz = (u16)sensors.memory_mhz;
    metrics.throttling = 0;
    memcpy(contents, &metrics, sizeof metrics);
    return sizeof metrics;
}
