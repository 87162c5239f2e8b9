/* A library that has an effect, and then loads another, before main. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

__attribute__((constructor)) static void start(void)
{
    dprintf(1, "constructor\n");
    dlopen(getenv("LIBRARY_TO_LOAD"), RTLD_NOW);
}
