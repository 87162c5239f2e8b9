#include "process.h"

#include "compute/tick.h"
#include "grant.h"
#include "log.h"
#include "login.h"
#include "resolve.h"
#include "slices.h"

struct process process;

static bool is_prepared, must_notice_forks;

void process_prepare(void)
{
    if (is_prepared)
        return;
    is_prepared = true;
    /* The kernel does this for every kind of fork, where an atfork handler would need the host's libc. */
    must_notice_forks = sys_advise(&process, sizeof process, ADVISE_WIPE_ON_FORK) < 0;
}

/* Before Linux 4.14. A child cannot use the GPU without opening it again, and the runtime does that in one thread. */
static void forget_parent(void)
{
    uint32_t pid = sys_pid();
    if (process.pid && process.pid != pid)
        __builtin_memset(&process, 0, sizeof process);
    process.pid = pid;
}

static bool ledger_problem(size_t depth, int error, struct vgpu_text *problem)
{
    const char *hint = "end the slice's processes and start them again";
    if (error == VGPU_ERROR_NO_SLOT || error == VGPU_ERROR_NO_COLUMN)
        hint = "spread the work over several slices";
    else if (error == -ERR_ACCES)
        hint = "run the program as the slice's owner";
    else if (error == -ERR_NOSPC)
        hint = "free 1 MiB there";
    vgpu_text_format(problem, "cannot use the ledger %q: %s (%s)", slices.list[depth].ledger_path,
                     vgpu_error_text(error), hint);
    return false;
}

static bool open_ledgers(struct vgpu_text *problem)
{
    for (size_t depth = 0; depth < slices.count; depth++) {
        const struct slice *slice = &slices.list[depth];
        struct vgpu_tenant *tenant = &process.tenants[depth];
        if (!vgpu_grant_is_sound(slice->grant)) {
            vgpu_text_format(problem, "the grant of %q is damaged (end the slice's processes and start them again)",
                             slice->ledger_path);
            return false;
        }
        if (slice->grant->problem[0]) {
            vgpu_text_append(problem, slice->grant->problem, vgpu_length(slice->grant->problem));
            return false;
        }
        int result = tenant->ledger ? 0 : vgpu_ledger_open(tenant, slice->ledger_path, slice->ledger_id);
        if (result < 0)
            return ledger_problem(depth, result, problem);
    }
    return true;
}

static int take_slot(size_t depth)
{
    struct vgpu_tenant *tenant = &process.tenants[depth];
    const struct slice *slice = &slices.list[depth];
    tenant->scope = slice->grant->flags & VGPU_GRANT_FROM_ENVIRONMENT ? 0 : slice->ledger_id;
    int result = vgpu_ledger_join(tenant);
    for (struct gpu *gpu = process.gpus; result == 0 && gpu < process.gpus + process.gpu_count; gpu++) {
        struct share *share = &gpu->shares[depth];
        if (!gpu->is_granted || (result = vgpu_ledger_claim(tenant, gpu->node.gpu_id, &share->column)) < 0)
            continue;
        share->column->totals.pci_domain = gpu->node.pci_domain;
        share->column->totals.pci_location = gpu->node.pci_location;
        share->column->totals.grant_index = share->grant_index;
    }
    return result;
}

static bool take_slots(struct vgpu_text *problem)
{
    for (size_t depth = 0; depth < slices.count; depth++) {
        int result = take_slot(depth);
        if (result < 0)
            return ledger_problem(depth, result, problem);
    }
    return true;
}

/* Under process.lock. A process asks once, and a forked child may ask again. */
static void enter_login_slice(const struct library *library)
{
    if (!slices.is_login || slices.count || process.has_asked_for_slice)
        return;
    process.has_asked_for_slice = true;
    login_enter(library);
}

static void advance(const struct library *library, enum process_stage stage)
{
    char buffer[640];
    struct vgpu_text problem = vgpu_text_in(buffer, sizeof buffer);
    bool joining = stage == PROCESS_JOINED;
    /* PyTorch counts its GPUs with an SMI library. A tool that has no HIP books nothing, and sees the whole machine. */
    if (joining || library_has_hip())
        enter_login_slice(library);
    if (!joining && !slices.count)
        return;
    if (slices.problem)
        vgpu_text_format(&problem, "%s", slices.problem);
    if (slices.problem || !open_ledgers(&problem) || !resolve_gpus(library, joining, &problem) ||
        (joining && !(take_slots(&problem) && tick_join(library, &problem)))) {
        /* Asking an SMI library is no use of the GPU, and the program may yet put its variables right. */
        if (!joining)
            return;
        log_line(LOG_ERROR, "refusing the GPU: %s", buffer);
        stage = PROCESS_REFUSED;
    }
    __atomic_store_n(&process.stage, stage, __ATOMIC_RELEASE);
}

bool process_join(const struct library *library)
{
    if (must_notice_forks)
        forget_parent();
    if (process_is_joined())
        return true;
    mutex_lock(&process.lock);
    if (process.stage < PROCESS_JOINED)
        advance(library, PROCESS_JOINED);
    mutex_unlock(&process.lock);
    return process_is_joined();
}

bool process_can_tick(void)
{
    for (size_t i = 0; i < COUNT_OF(process.fault_events); i++)
        if (__atomic_load_n(&process.fault_events[i], __ATOMIC_SEQ_CST))
            return true;
    return false;
}

/* Until the runtime starts, the program may still choose other GPUs of its slice. */
static void forget_earlier_choice(const struct library *library)
{
    if (process.stage > PROCESS_WATCHING || !library->getenv)
        return;
    struct environment environment = slices_environment(library);
    uint64_t hash = vgpu_hash(settings_get(&environment, VISIBLE_VARIABLE));
    if (hash != process.watched_choice_hash)
        __atomic_store_n(&process.stage, PROCESS_NEW, __ATOMIC_RELEASE);
    process.watched_choice_hash = hash;
}

bool process_watch(const struct library *library)
{
    if (must_notice_forks)
        forget_parent();
    mutex_lock(&process.lock);
    forget_earlier_choice(library);
    if (process.stage == PROCESS_NEW)
        advance(library, PROCESS_WATCHING);
    if (process.stage == PROCESS_WATCHING || process.stage == PROCESS_JOINED)
        return true;
    mutex_unlock(&process.lock);
    return false;
}

void process_unwatch(void)
{
    mutex_unlock(&process.lock);
}

const char *process_visible_devices(const struct library *library, const char *value)
{
    /* ROCr reads the variable as it starts, before its first call to the driver. */
    if (must_notice_forks)
        forget_parent();
    mutex_lock(&process.lock);
    enter_login_slice(library);
    mutex_unlock(&process.lock);
    if (!slices.count)
        return value;
    if (!process_watch(library))
        return value ? value : slice_visible_devices(&slices.list[0]);
    value = resolve_visible_devices(value);
    process_unwatch();
    return value;
}

struct gpu *process_gpu(uint32_t gpu_id)
{
    for (uint32_t i = 0; i < process.gpu_count; i++)
        if (process.gpu_ids[i] == gpu_id)
            return process.gpus[i].is_granted ? &process.gpus[i] : NULL;
    return NULL;
}

struct gpu *process_gpu_at(uint32_t pci_domain, uint32_t pci_location)
{
    for (struct gpu *gpu = process.gpus; gpu < process.gpus + process.gpu_count; gpu++)
        if (gpu->node.pci_domain == pci_domain && gpu->node.pci_location == pci_location)
            return gpu->is_granted ? gpu : NULL;
    return NULL;
}
