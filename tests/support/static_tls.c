/* Initial-exec TLS, as jemalloc has: any auditor leaves too little room for it, unless a tunable adds more. */
#ifndef TLS_BYTES
#define TLS_BYTES 4096
#endif
#ifndef TLS_MODEL
#define TLS_MODEL "initial-exec"
#endif

__attribute__((tls_model(TLS_MODEL))) static volatile __thread char storage[TLS_BYTES];

long touch_tls(void)
{
    return ++storage[sizeof storage - 1];
}
