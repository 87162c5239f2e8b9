/* Reaches two HIP functions in the way that -DBY_... and the linker's flags choose. */
#include <stddef.h>

int hipMalloc(void **block, size_t size_bytes);
int hipMemGetInfo(size_t *free_bytes, size_t *total_bytes);

typedef int (*malloc_function)(void **, size_t);
typedef int (*info_function)(size_t *, size_t *);

#if defined BY_DATA
static volatile malloc_function malloc_pointer = hipMalloc;
static volatile info_function info_pointer = hipMemGetInfo;
#define MALLOC malloc_pointer
#define INFO info_pointer
#elif defined BY_ADDRESS
#define MALLOC ((volatile malloc_function){hipMalloc})
#define INFO ((volatile info_function){hipMemGetInfo})
#else
#define MALLOC hipMalloc
#define INFO hipMemGetInfo
#endif

int bound_malloc(void **block, size_t size_bytes)
{
    return MALLOC(block, size_bytes);
}

int bound_info(size_t *free_bytes, size_t *total_bytes)
{
    return INFO(free_bytes, total_bytes);
}

#ifdef FROM_CONSTRUCTOR
#include <stdio.h>

size_t constructor_total_bytes;

__attribute__((constructor)) static void start(void)
{
    size_t free_bytes;
    void *block;
    int status = INFO(&free_bytes, &constructor_total_bytes);
    printf("constructor: %d %d\n", status, MALLOC(&block, 64 << 20));
    fflush(stdout);
}
#endif
