/* Defines HIP's functions and forwards them, as preloaded profilers do. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

int hipGetDevice(int *device)
{
    return ((int (*)(int *))dlsym(RTLD_NEXT, "hipGetDevice"))(device);
}

int hipMalloc(void **block, size_t bytes)
{
    return ((int (*)(void **, size_t))dlsym(RTLD_NEXT, "hipMalloc"))(block, bytes);
}

int hipMallocManaged(void **block, size_t bytes, unsigned flags)
{
    return ((int (*)(void **, size_t, unsigned))dlsym(RTLD_NEXT, "hipMallocManaged"))(block, bytes, flags);
}

int allocate_both_kinds(size_t bytes)
{
    void *block;
    return hipMalloc(&block, bytes) || hipMallocManaged(&block, bytes, 1);
}
