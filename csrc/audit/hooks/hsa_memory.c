/* HSA's allocating calls: the hooks label the allocations that a program makes directly. */
#include "hooks.h"
#include "hsa.h"
#include "loader/patch.h"
#include "memory/budget.h"

/* A card tells a request that is larger than all its memory from one that does not fit now. */
static int as_on_a_small_card(int status, const struct mark *mark, uint64_t request_bytes)
{
    bool is_refused = status == HSA_OUT_OF_RESOURCES && mark_met_a_limit(mark);
    return is_refused && request_bytes > budget_ceiling_bytes(mark->refusal.gpu) ? HSA_INVALID_ALLOCATION : status;
}

/* HIP comes here for its own needs too; its hooks have marked those calls that are the application's. */
__attribute__((noinline)) static int allocate_for(const void *caller, word a, word b, word c, word d, word e,
                                                  const struct site *site)
{
    if (!library_hip_at(caller)) {
        struct mark_scope scope = budget_begin_call();
        return budget_end_call(scope, as_on_a_small_card(call_real(site, a, b, c, d, e), scope.mark, b));
    }
    struct mark *mark = mark_for(MARK_VRAM_ONLY);
    if (mark_met_a_limit(mark))
        return HSA_OUT_OF_RESOURCES;
    int status = call_real(site, a, b, c, d, e);
    if (mark && status == HSA_SUCCESS)
        mark->refusal.gpu = NULL;
    return status;
}

/* Every hipMalloc passes here, already marked, and only jumps on. */
static int allocate(word a, word b, word c, word d, word e, SITE_AFTER_5)
{
    if (mark_at_home_is(MARK_ALLOCATING))
        return call_real(site, a, b, c, d, e);
    return allocate_for(__builtin_return_address(0), a, b, c, d, e, site);
}

void hook_hsa_memory(struct library *library, struct image *image)
{
    const struct hook hooks[] = {
        {"hsa_amd_memory_pool_allocate", allocate, 0},
        {"hsa_amd_vmem_handle_create", allocate, 0},
        {"hsa_memory_allocate", allocate, 0},
    };
    patch_exports(library, image, hooks, COUNT_OF(hooks));
}
