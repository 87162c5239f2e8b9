/* The ROCm libraries of this process, and the hooks in them. A process may load several copies of each. */
#ifndef VGPU_LIBRARY_H
#define VGPU_LIBRARY_H

#include "image.h"
#include "region.h"

enum { MAX_LIBRARIES = 32, MAX_SMI_DEVICES = 256 };

/* A library's own functions that its hooks call. */
enum helper {
    HIP_GET_DEVICE,
    HIP_MALLOC,
    HIP_MALLOC_MANAGED,
    HIP_STREAM_QUERY,
    HIP_STREAM_IS_CAPTURING,
    HSA_AGENT_GET_INFO,
    HSA_ITERATE_AGENTS,
    HSA_ITERATE_POOLS,
    HSA_SHUT_DOWN,
    HSA_QUEUE_DESTROY,
    AMDGPU_DEVICE_FD,
    RSMI_DEVICE_COUNT,
    RSMI_PCI_ID,
    AMDSMI_SOCKETS,
    AMDSMI_PROCESSORS,
    AMDSMI_PROCESSOR_TYPE,
    AMDSMI_PCI_ID,
    HELPER_COUNT,
};

struct library;

/* One hooked function of one library. Callers reach a thunk, which passes the site to the handler as its sixth
 * register argument. A sixth argument of the function's own is left in r11. */
struct site {
    void *handler;
    void *real;
    struct library *library;
    uint64_t detail; /* the hook's, so that one handler can serve several functions */
};

/* Fills the argument registers between a function's own and the site. */
typedef uintptr_t word;
#define UNUSED __attribute__((unused))
#define SITE_AFTER_5 const struct site *site
#define SITE_AFTER_4 UNUSED word unused5, SITE_AFTER_5
#define SITE_AFTER_3 UNUSED word unused4, SITE_AFTER_4
#define SITE_AFTER_2 UNUSED word unused3, SITE_AFTER_3
#define SITE_AFTER_1 UNUSED word unused2, SITE_AFTER_2
#define SITE_AFTER_0 UNUSED word unused1, SITE_AFTER_1

/* Calls the hooked function, if it takes integers and pointers and returns a status. */
static inline int call_real(const struct site *site, word a, word b, word c, word d, word e)
{
    return ((int (*)(word, word, word, word, word))site->real)(a, b, c, d, e);
}

/* Tables of hooks are built on the stack: static ones would cost every process their relocations. */
struct hook {
    const char *name;
    void *handler;
    uint64_t detail;
};

/* One HIP device's CU counts. */
struct hip_cu_counts {
    uint32_t told_cus;     /* to HIP, which bounds cooperative grids by it */
    uint32_t reported_cus; /* to HIP's callers */
    uint32_t cus_per_unit; /* 2 where HIP counts pairs */
    bool is_narrowed;      /* by ROC_GLOBAL_CU_MASK */
    bool can_overfill;     /* HIP's bound is more than its queues' CUs can hold at once */
};

struct library {
    const struct loaded_object *object; /* NULL once unloaded; the rest stays, as other threads may be inside */
    uintptr_t code_start, code_end;
    struct table_copy {
        void *address;
        size_t bytes;
    } symbols, relocations;

    /* Where the loader puts these imports. Through them we reach the libc, and any preloads, that the library uses. */
    void *const *errno_location, *const *open, *const *getenv;

    void *helpers[HELPER_COUNT]; /* unhooked; NULL where it has none */

    bool has_failed;

    /* HIP only */
    bool is_hip, asks_hsa_for_free_memory;
    uint32_t device_count;
    uint32_t device_gpu_ids[VGPU_MAX_GPUS]; /* by HIP ordinal */
    struct hip_cu_counts device_cus[VGPU_MAX_GPUS];
    bool has_null_stream[VGPU_MAX_GPUS];

    /* SMI only */
    bool is_smi;
    uint32_t smi_device_count;             /* 0 until the ids are read */
    uint64_t smi_pci_ids[MAX_SMI_DEVICES]; /* by ROCm SMI's own index */
};

/* These run under the loader's lock. library_add gives NULL if there are too many. */
struct library *library_add(const struct loaded_object *object);
void library_remove(const struct loaded_object *object);

/* The address to call instead of `real`. If there is no room, that is `real`, and the library has failed. */
void *library_hook(struct library *library, const struct hook *hook, void *real, struct site **site);

/* The copy of HIP whose code this is, or NULL. */
struct library *library_hip_at(const void *address);

/* Whether a copy of HIP is loaded. */
bool library_has_hip(void);

/* Whether the code is an SMI library's, or the shim's own. */
bool library_is_smi_or_shim_at(const void *address);

/* Sets errno as the library sees it, and returns -1. */
int library_fail(const struct library *library, int error);
int library_errno(const struct library *library);

/* `library`, or if that imports no `open`, another that does. Preloads see only what is opened through one. */
const struct library *library_that_opens(const struct library *library);

/* Returns a descriptor or a negative errno, and leaves errno alone. */
int library_open(const struct library *library, const char *path, int flags);

#endif
