/* Initial-exec TLS, as jemalloc has: any auditor leaves too little room for it, unless a tunable adds more. */
__attribute__((tls_model("initial-exec"))) __thread char storage[4096];

long touch_tls(void)
{
    return ++storage[sizeof storage - 1];
}
