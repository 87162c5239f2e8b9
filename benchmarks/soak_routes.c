/* Allocators whose arguments do not fit the client's allocate(&block, bytes, extra). */
#include <dlfcn.h>
#include <stdint.h>

typedef uint64_t word;

enum { OUT_OF_MEMORY = 2, HSA_OUT_OF_RESOURCES = 0x1008, ROW_BYTES = 4096 };

static int call(const char *library, const char *name, word a, word b, word c, word d)
{
    return ((int (*)(word, word, word, word))dlsym(dlopen(library, RTLD_NOW), name))(a, b, c, d);
}

int allocate_pitched(word *block, word bytes)
{
    word pitch;
    return call("libamdhip64.so", "hipMallocPitch", (word)block, (word)&pitch, ROW_BYTES, bytes / ROW_BYTES);
}

int allocate_virtual(word *handle, word bytes)
{
    const int32_t pinned_on_device_0[8] = {1, 0, 1, 0};
    return call("libamdhip64.so", "hipMemCreate", (word)handle, bytes, (word)pinned_on_device_0, 0);
}

int allocate_by_hsa(word *block, word bytes, word pool)
{
    int status = call("libhsa-runtime64.so.1", "hsa_amd_memory_pool_allocate", pool, bytes, 0, (word)block);
    return status == HSA_OUT_OF_RESOURCES ? OUT_OF_MEMORY : status;
}
