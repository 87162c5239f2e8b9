/* Copied under any name, it makes a call come from a file of that name. */
#include <stdint.h>

int call_from_here(int (*function)(uint64_t, uint64_t, uint64_t), uint64_t a, uint64_t b, uint64_t c)
{
    volatile int status = function(a, b, c); /* no tail call, which would hide this file */
    return status;
}
