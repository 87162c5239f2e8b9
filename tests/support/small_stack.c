/* Linked into client.c: the shim runs on its caller's stack, however small that is. */
#include <pthread.h>
#include <stdint.h>

int kfd_allocate(uint64_t *handle, uint64_t size_bytes, uint64_t fd_and_gpu);

static void *allocate(void *argument)
{
    uint64_t *request = argument, handle;
    return (void *)(intptr_t)kfd_allocate(&handle, request[0], request[1]);
}

int allocate_on_small_stack(uint64_t size_bytes, uint64_t fd_and_gpu)
{
    uint64_t request[] = {size_bytes, fd_and_gpu};
    pthread_attr_t attributes;
    pthread_t thread;
    void *result;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 16384);
    if (pthread_create(&thread, &attributes, allocate, request) != 0)
        return -1;
    pthread_join(thread, &result);
    return (int)(intptr_t)result;
}
