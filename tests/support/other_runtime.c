/* Stands in for an HSA runtime that finds its agents without KFD, as ROCm for WSL does through /dev/dxg. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int hsa_init(void)
{
    const char *udmabuf = getenv("HSA_USE_UDMABUF");
    printf("started, udmabuf %s\n", udmabuf && atoi(udmabuf) ? "on" : "off");
    return fflush(stdout);
}

int hsa_shut_down(void)
{
    puts("shut down");
    return fflush(stdout);
}

/* An agent's handle is its kind of device: 0 a CPU, 1 a GPU, 3 an NPU. */
int hsa_iterate_agents(int (*visit)(uint64_t, void *), void *data)
{
    int status = visit(0, data);
    return status ? status : visit(SECOND_AGENT, data);
}

int hsa_agent_get_info(uint64_t agent, int attribute, uint32_t *value)
{
    *value = (uint32_t)agent;
    return attribute != 17;
}
