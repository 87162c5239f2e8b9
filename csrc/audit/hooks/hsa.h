/* What the hooks in ROCr, the HSA runtime, share. */
#ifndef VGPU_HSA_H
#define VGPU_HSA_H

#include "loader/library.h"

enum { HSA_DEVICE_GPU = 1 };
enum {
    HSA_SUCCESS = 0,
    HSA_BREAK = 1,
    HSA_INVALID_ALLOCATION = 0x1003,
    HSA_INVALID_QUEUE = 0x1007,
    HSA_OUT_OF_RESOURCES = 0x1008
};

enum agent_attribute {
    AGENT_DEVICE = 17,
    AGENT_CU_COUNT = 0xA002,
    AGENT_PCI_LOCATION = 0xA006,
    AGENT_PCI_DOMAIN = 0xA00F,
    AGENT_COOPERATES = 0xA010,
    AGENT_COOPERATIVE_CU_COUNT = 0xA014,
    AGENT_FREE_MEMORY = 0xA015,
    AGENT_GPU_ID = 0xA112,
};

typedef int (*visitor)(uint64_t handle, void *data);

static inline bool agent_info(const struct library *rocr, uint64_t agent, enum agent_attribute attribute,
                              uint32_t *value)
{
    int (*get_info)(uint64_t, int, void *) = rocr->helpers[HSA_AGENT_GET_INFO];
    return get_info && get_info(agent, attribute, value) == HSA_SUCCESS;
}

static inline bool is_gpu(const struct library *rocr, uint64_t agent)
{
    uint32_t device = 0;
    return agent_info(rocr, agent, AGENT_DEVICE, &device) && device == HSA_DEVICE_GPU;
}

#endif
