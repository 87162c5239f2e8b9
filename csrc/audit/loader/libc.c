/* The compiler emits calls to these two even in freestanding code. Plain loops would compile into calls to themselves.
 */
#include <stddef.h>

void *memcpy(void *target, const void *source, size_t bytes);
void *memset(void *target, int value, size_t bytes);

void *memcpy(void *target, const void *source, size_t bytes)
{
    void *cursor = target;
    __asm__ volatile("rep movsb" : "+D"(cursor), "+S"(source), "+c"(bytes) : : "memory");
    return target;
}

void *memset(void *target, int value, size_t bytes)
{
    void *cursor = target;
    __asm__ volatile("rep stosb" : "+D"(cursor), "+c"(bytes) : "a"(value) : "memory");
    return target;
}
