/* What a ledger says of a slice's work on one GPU. The agent asks hundreds of times a second, so this reads no more. */
#ifndef VGPU_TICK_SUMMARY_H
#define VGPU_TICK_SUMMARY_H

#include "ledger_read.h"

struct vgpu_tick_summary {
    uint64_t active_at_ns; /* when a process last had work on the GPU, or joined the slice */
    bool has_processes;
    bool has_all_ticks, has_any_tick; /* fresh ones, among the processes that have opened the GPU */
    bool has_request;                 /* an allocation is waiting */
};

int vgpu_ticks_summarize(int fd, uint32_t gpu_id, struct vgpu_tick_summary *summary);

#endif
