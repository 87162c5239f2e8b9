#include "prefetches.h"

#include "budget.h"
#include "hooks/hooks.h"
#include "log.h"
#include "size.h"
#include "spills.h"

static struct record_key key_at(uint64_t address, enum record_space space)
{
    return (struct record_key){.id = address, .space = space};
}

/* If the table cannot grow, the record is lost and its charge stays until the process ends. */
static void store(const struct record *record, uint64_t *count)
{
    struct record replaced;
    __atomic_fetch_add(count, 1, __ATOMIC_RELAXED);
    records_put(record, &replaced);
    if (replaced.key.space) {
        __atomic_fetch_sub(count, 1, __ATOMIC_RELAXED);
        budget_refund(&replaced.charge);
    }
}

static int keep_in_host_memory(const struct driver_call *call, struct kfd_svm_attribute *location)
{
    uint32_t gpu_id = location->value;
    location->value = KFD_SVM_HOST_MEMORY;
    int result = driver_forward(call);
    location->value = gpu_id;
    return result;
}

static int move_into_vram(const struct driver_call *call, const struct claim *claim, enum record_space space,
                          uint64_t *count)
{
    const struct kfd_svm *request = call->arguments;
    int result = driver_forward(call);
    if (result < 0) {
        budget_refund(&claim->charge);
        return result;
    }
    budget_confirm(claim);
    store(&(struct record){.key = key_at(request->address, space), .charge = claim->charge}, count);
    return result;
}

/* Where the hardware puts a queue's waves while another queue has its turn. */
static int place_save_area(const struct driver_call *call, struct gpu *gpu, struct kfd_svm_attribute *location)
{
    const struct kfd_svm *request = call->arguments;
    struct claim claim;
    if (budget_claim(gpu, OWNER_SAVE_AREA, request->bytes, &claim))
        return move_into_vram(call, &claim, RECORD_SAVE_AREA, &process.save_area_count);
    int result = keep_in_host_memory(call, location);
    if (result < 0)
        return result;
    log_line(LOG_INFO, "GPU %lu: a queue's save area of %lu MiB stays in host memory",
             gpu->machine_index, request->bytes / MIB);
    struct record area = {.key = key_at(request->address, RECORD_SAVE_AREA),
                          .charge = spills_note(gpu, request->bytes)};
    store(&area, &process.save_area_count);
    return result;
}

/* The thunk gives a save area back by unmapping it. The address may be used again at once, so the record goes first. */
int munmap_hook(void *address, size_t bytes, SITE_AFTER_2)
{
    struct record area;
    bool is_area = __atomic_load_n(&process.save_area_count, __ATOMIC_RELAXED) &&
                   records_take(key_at((uintptr_t)address, RECORD_SAVE_AREA), &area);
    int result = call_real(site, (word)address, bytes, 0, 0, 0);
    if (is_area) {
        __atomic_fetch_sub(&process.save_area_count, 1, __ATOMIC_RELAXED);
        budget_refund(&area.charge);
    }
    return result;
}

struct span {
    uint64_t start, end;
};

struct cut {
    struct span span;
    struct record before, after; /* what is left of the records that reach past the span's ends */
};

static bool refund_overlap(const struct record *prefetch, void *context)
{
    struct cut *cut = context;
    uint64_t start = prefetch->key.id, end = start + prefetch->charge.bytes;
    if (end <= cut->span.start || start >= cut->span.end)
        return false;
    struct charge overlap = prefetch->charge;
    if (start < cut->span.start && !cut->before.key.space) {
        cut->before = *prefetch;
        overlap.bytes -= cut->before.charge.bytes = cut->span.start - start;
    }
    if (end > cut->span.end && !cut->after.key.space) {
        cut->after = *prefetch;
        cut->after.key.id = cut->span.end;
        overlap.bytes -= cut->after.charge.bytes = end - cut->span.end;
    }
    __atomic_fetch_sub(&process.prefetch_count, 1, __ATOMIC_RELAXED);
    budget_refund(&overlap);
    return true;
}

static void refund_span(struct span span)
{
    struct cut cut = {.span = span};
    if (__atomic_load_n(&process.prefetch_count, __ATOMIC_RELAXED))
        records_sweep(RECORD_PREFETCH, refund_overlap, &cut);
    if (cut.before.key.space)
        store(&cut.before, &process.prefetch_count);
    if (cut.after.key.space)
        store(&cut.after, &process.prefetch_count);
}

struct managed_search {
    struct span span;
    const struct gpu *gpu;
    bool is_found;
};

static bool note_if_around(const struct record *managed, void *context)
{
    struct managed_search *search = context;
    search->is_found |= &process.gpus[managed->charge.gpu_index] == search->gpu &&
                        managed->key.id < search->span.start + PAGE_BYTES &&
                        search->span.end <= whole_pages(managed->key.id + managed->charge.bytes);
    return false;
}

/* Managed memory was charged in full when it was allocated. */
static bool is_managed_on(const struct gpu *gpu, struct span span)
{
    struct managed_search search = {span, gpu, false};
    struct record managed;
    if (records_get(key_at(span.start, RECORD_MANAGED), &managed))
        note_if_around(&managed, &search);
    else if (__atomic_load_n(&process.managed_count, __ATOMIC_RELAXED))
        records_sweep(RECORD_MANAGED, note_if_around, &search);
    return search.is_found;
}

/* The same call with nothing to move. One that the driver rejects must refund nothing. */
static int try_without_moving(const struct driver_call *call, struct kfd_svm_attribute *location)
{
    const struct kfd_svm_attribute asked = *location;
    *location = (struct kfd_svm_attribute){KFD_SVM_SET_FLAGS, 0};
    int result = driver_forward(call);
    *location = asked;
    return result;
}

static int prefetch(const struct driver_call *call, struct gpu *gpu, struct kfd_svm_attribute *location)
{
    const struct kfd_svm *request = call->arguments;
    const struct span span = {request->address, request->address + request->bytes};
    int result = __atomic_load_n(&process.prefetch_count, __ATOMIC_RELAXED) ? try_without_moving(call, location) : 0;
    if (result < 0)
        return result;
    refund_span(span);
    if (gpu && is_managed_on(gpu, span))
        return driver_forward(call);
    struct claim claim;
    if (!gpu || !budget_claim(gpu, OWNER_MANAGED, request->bytes, &claim))
        return keep_in_host_memory(call, location);
    __atomic_store_n(&process.kfd_fd, call->fd, __ATOMIC_RELAXED);
    __atomic_store_n(&process.kfd_site, call->site, __ATOMIC_RELAXED);
    return move_into_vram(call, &claim, RECORD_PREFETCH, &process.prefetch_count);
}

int prefetches_set_attributes(const struct driver_call *call)
{
    struct kfd_svm *request = call->arguments;
    size_t call_bytes = call->request >> 16 & 0x3fff;
    /* The driver rejects all of these but the first. */
    if (request->operation != KFD_SVM_SET ||
        call_bytes < sizeof *request + request->count * sizeof *request->attributes || !request->bytes ||
        (request->address | request->bytes) % PAGE_BYTES)
        return driver_forward(call);
    struct kfd_svm_attribute *location = NULL;
    bool is_save_area = false;
    for (struct kfd_svm_attribute *each = request->attributes; each < request->attributes + request->count; each++) {
        location = each->type == KFD_SVM_PREFETCH ? each : location;
        is_save_area |= each->type == KFD_SVM_SET_FLAGS && each->value & KFD_SVM_ALWAYS_MAPPED;
    }
    if (!location)
        return driver_forward(call);
    /* The driver moves nothing on an APU, whose memory is the host's. */
    struct gpu *gpu = process_gpu(location->value);
    if (gpu && gpu->is_apu)
        gpu = NULL;
    return gpu && is_save_area ? place_save_area(call, gpu, location) : prefetch(call, gpu, location);
}

/* The driver forgets a page's attributes when the page is unmapped. */
static bool is_still_prefetched(uint64_t page, const struct gpu *gpu)
{
    struct {
        uint64_t address, bytes;
        uint32_t operation, count;
        struct kfd_svm_attribute location;
    } query = {page, PAGE_BYTES, KFD_SVM_GET, 1, {KFD_SVM_PREFETCH, 0}};
    const struct driver_call call = {process.kfd_site, process.kfd_fd, KFD_SVM_ONE_ATTRIBUTE_REQUEST, &query};
    return driver_forward(&call) == 0 && query.location.value == gpu->node.gpu_id;
}

static bool refund_if_unmapped(const struct record *prefetch, UNUSED void *context)
{
    const struct gpu *gpu = &process.gpus[prefetch->charge.gpu_index];
    if (is_still_prefetched(prefetch->key.id, gpu) ||
        is_still_prefetched(prefetch->key.id + prefetch->charge.bytes - PAGE_BYTES, gpu))
        return false;
    __atomic_fetch_sub(&process.prefetch_count, 1, __ATOMIC_RELAXED);
    budget_refund(&prefetch->charge);
    return true;
}

void prefetches_settle(void)
{
    if (__atomic_load_n(&process.prefetch_count, __ATOMIC_RELAXED))
        records_sweep(RECORD_PREFETCH, refund_if_unmapped, NULL);
}

void prefetches_note_xnack_mode(int32_t mode)
{
    for (const struct gpu *gpu = process.gpus; mode > 0 && gpu < process.gpus + process.gpu_count; gpu++) {
        if (!gpu->is_granted || gpu->is_apu || budget_limit_bytes(gpu) == VGPU_UNLIMITED)
            continue;
        log_line(LOG_WARNING,
                 "XNACK is on: ordinary memory that a kernel touches moves to GPU %lu without counting towards the "
                 "limit (set HSA_XNACK=0, or allocate it with hipMallocManaged)",
                 gpu->machine_index);
        return;
    }
}
