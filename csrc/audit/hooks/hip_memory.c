/* HIP's allocating calls: the hooks label the application's allocations and charge managed memory. */
#include "hip.h"
#include "hooks.h"
#include "loader/objects.h"
#include "loader/patch.h"
#include "memory/budget.h"
#include "memory/prefetches.h"
#include "size.h"

enum { HIP_OUT_OF_MEMORY = 2, HIP_ATTACH_GLOBAL = 1 };
enum { HIP_STREAM_LEGACY = 1, HIP_STREAM_PER_THREAD = 2 };

/* hipExtent is passed on the stack. Copying one that is not there reads the caller's frame and does no harm. */
struct extent {
    size_t width, height, depth;
};

static int allocate(word a, word b, word c, word d, word e, SITE_AFTER_5, struct extent extent)
{
    int (*real)(word, word, word, word, word, struct extent) = site->real;
    struct mark_scope scope = budget_begin_call();
    return budget_end_call(scope, real(a, b, c, d, e, extent));
}

/* Only a call that fails inside HIP sets what hipGetLastError returns. */
static int fail_as_out_of_memory(const struct library *hip, void **pointer)
{
    call_helper(hip, HIP_MALLOC, (word)pointer, UINT64_C(1) << 60, 0);
    *pointer = NULL;
    return HIP_OUT_OF_MEMORY;
}

/* HIP would put a refused array into host memory, where it is slow and under no limit. */
static int allocate_array(void **array, word b, word c, word d, word e, SITE_AFTER_5, struct extent extent)
{
    struct mark_scope scope = budget_begin_call(), inner = mark_enter(MARK_VRAM_ONLY);
    int status = allocate((word)array, b, c, d, e, site, extent);
    mark_leave(inner);
    if (status != HIP_SUCCESS && mark_met_a_limit(scope.mark))
        status = fail_as_out_of_memory(site->library, array);
    return budget_end_call(scope, status);
}

/* A default stream is made at its first use. Inside the mark its memory would pass for the application's, and HIP
 * crashes if that is refused. Neither call waits, and a query would end a capture on the per-thread stream. */
static void create_default_stream(struct library *hip, word stream)
{
    int capture_status, ordinal;
    if (stream == HIP_STREAM_PER_THREAD) {
        call_helper(hip, HIP_STREAM_IS_CAPTURING, stream, (word)&capture_status, 0);
    } else if (stream <= HIP_STREAM_LEGACY && (uint32_t)(ordinal = current_device(hip)) < VGPU_MAX_GPUS &&
               !__atomic_load_n(&hip->has_null_stream[ordinal], __ATOMIC_ACQUIRE)) {
        call_helper(hip, HIP_STREAM_QUERY, 0, 0, 0);
        __atomic_store_n(&hip->has_null_stream[ordinal], true, __ATOMIC_RELEASE);
    }
}

/* The hook's detail says which argument is the stream. */
static int allocate_on_stream(word a, word b, word c, word d, SITE_AFTER_4)
{
    create_default_stream(site->library, site->detail == 3 ? c : d);
    struct mark_scope scope = budget_begin_call();
    return budget_end_call(scope, call_real(site, a, b, c, d, 0));
}

static struct record_key managed_key(const void *pointer)
{
    return (struct record_key){.id = (uintptr_t)pointer, .space = RECORD_MANAGED};
}

static int charge_managed(const struct library *hip, struct gpu *gpu, void **pointer, size_t bytes, unsigned flags)
{
    struct claim claim;
    if (!gpu || !budget_claim(gpu, OWNER_MANAGED, whole_pages(bytes), &claim))
        return fail_as_out_of_memory(hip, pointer);
    int status = call_helper(hip, HIP_MALLOC_MANAGED, (word)pointer, bytes, flags);
    if (status != HIP_SUCCESS) {
        budget_refund(&claim.charge);
        return status;
    }
    budget_confirm(&claim);
    struct record replaced;
    __atomic_fetch_add(&process.managed_count, 1, __ATOMIC_RELAXED);
    records_put(&(struct record){.key = managed_key(*pointer), .charge = claim.charge}, &replaced);
    if (replaced.key.space) {
        __atomic_fetch_sub(&process.managed_count, 1, __ATOMIC_RELAXED);
        budget_refund(&replaced.charge);
    }
    return status;
}

/* Managed memory migrates into VRAM with no allocation call to the driver. */
static int malloc_managed(void **pointer, size_t bytes, unsigned flags, SITE_AFTER_3)
{
    const struct library *hip = site->library;
    int ordinal = current_device(hip);
    /* A tracing library that defines HIP's functions too is hooked as well, but has no devices of its own. */
    if (!pointer || !bytes || (uint32_t)ordinal >= hip->device_count)
        return call_helper(hip, HIP_MALLOC_MANAGED, (word)pointer, bytes, flags);
    struct mark_scope scope = budget_begin_call();
    return budget_end_call(scope, charge_managed(hip, gpu_of_device(hip, ordinal), pointer, bytes, flags));
}

static int malloc_plain(void **pointer, size_t bytes, SITE_AFTER_2)
{
    /* This may be the program's first call, and the grant's switches are read when the runtime starts. */
    if (!process_is_joined())
        current_device(site->library);
    if (process.oversubscribes && pointer && bytes && site->library->helpers[HIP_MALLOC_MANAGED])
        return malloc_managed(pointer, bytes, HIP_ATTACH_GLOBAL, 0, 0, site);
    struct mark_scope scope = budget_begin_call();
    return budget_end_call(scope, call_real(site, (word)pointer, bytes, 0, 0, 0));
}

__attribute__((noinline)) static int free_if_managed(void *pointer, word stream, SITE_AFTER_2)
{
    struct record record, replaced;
    if (!records_take(managed_key(pointer), &record))
        return call_real(site, (word)pointer, stream, 0, 0, 0);
    int status = call_real(site, (word)pointer, stream, 0, 0, 0);
    if (status != HIP_SUCCESS) {
        records_put(&record, &replaced);
        return status;
    }
    __atomic_fetch_sub(&process.managed_count, 1, __ATOMIC_RELAXED);
    budget_refund(&record.charge);
    prefetches_settle(); /* it may have been moved to another GPU */
    return status;
}

/* Apart from the above, so that a program with no managed memory pays for one load and a jump. */
static int free_any(void *pointer, word stream, SITE_AFTER_2)
{
    if (__atomic_load_n(&process.managed_count, __ATOMIC_RELAXED))
        return free_if_managed(pointer, stream, 0, 0, 0, site);
    return call_real(site, (word)pointer, stream, 0, 0, 0);
}

static bool refund_if_unmapped(const struct record *managed, UNUSED void *context)
{
    if (sys_is_mapped(managed->key.id))
        return false;
    __atomic_fetch_sub(&process.managed_count, 1, __ATOMIC_RELAXED);
    budget_refund(&managed->charge);
    return true;
}

/* Whether a reset frees managed memory depends on the HIP version and on how many devices there are. */
static int device_reset(SITE_AFTER_0)
{
    int status = call_real(site, 0, 0, 0, 0, 0);
    if (__atomic_load_n(&process.managed_count, __ATOMIC_RELAXED))
        records_sweep(RECORD_MANAGED, refund_if_unmapped, NULL);
    return status;
}

/* ROCm 7 grows pools in chunks: a refused hipMallocAsync keeps all that it got, and the process crashes at exit. HIP
 * reads the switch from `environ` as it starts, so it has to be set with the setenv of the libc that HIP uses. */
static void initialise_without_chunked_pools(word argc, word argv, word environment, SITE_AFTER_3)
{
    objects_set_variable(site->library->object, "DEBUG_HIP_MEM_POOL_VMHEAP", "0", false);
    call_real(site, argc, argv, environment, 0, 0);
}

/* By the number at the end of its soname. A library without one is taken for new. */
static bool is_before_rocm_7(const struct image *image)
{
    const struct elf_dynamic *entry = image_entry(image, TAG_SONAME);
    for (const char *cursor = entry ? image->strings + entry->value : ""; *cursor; cursor++) {
        const char *version = vgpu_after(cursor, ".so.");
        uint64_t major;
        if (version && vgpu_take_number(&version, 10, &major))
            return major < 7;
    }
    return false;
}

void hook_hip_memory(struct library *library, struct image *image)
{
    const struct hook hooks[] = {
        {"hipMalloc", malloc_plain, 0},
        {"hipExtMallocWithFlags", allocate, 0},
        {"hipMallocPitch", allocate, 0},
        {"hipMemAllocPitch", allocate, 0},
        {"hipMalloc3D", allocate, 0},
        {"hipMallocArray", allocate_array, 0},
        {"hipMalloc3DArray", allocate_array, 0},
        {"hipArrayCreate", allocate_array, 0},
        {"hipArray3DCreate", allocate_array, 0},
        {"hipMallocMipmappedArray", allocate_array, 0},
        {"hipMipmappedArrayCreate", allocate_array, 0},
        {"hipMemCreate", allocate, 0},
        {"hipMallocAsync", allocate_on_stream, 3},
        {"hipMallocFromPoolAsync", allocate_on_stream, 4},
        {"hipMallocManaged", malloc_managed, 0},
        {"hipFree", free_any, 0},
        {"hipFreeAsync", free_any, 0},
        {"hipHostFree", free_any, 0},
        {"hipFreeHost", free_any, 0},
        {"hipDeviceReset", device_reset, 0},
    };
    library->helpers[HIP_GET_DEVICE] = image_function(image, "hipGetDevice");
    library->helpers[HIP_MALLOC] = image_function(image, "hipMalloc");
    library->helpers[HIP_MALLOC_MANAGED] = image_function(image, "hipMallocManaged");
    library->helpers[HIP_STREAM_QUERY] = image_function(image, "hipStreamQuery");
    library->helpers[HIP_STREAM_IS_CAPTURING] = image_function(image, "hipStreamIsCapturing");
    library->is_hip = true;
    patch_exports(library, image, hooks, COUNT_OF(hooks));
    if (!is_before_rocm_7(image))
        patch_initialiser(library, image, &(struct hook){"", initialise_without_chunked_pools, 0});
}
