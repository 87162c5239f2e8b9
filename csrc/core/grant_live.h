/* Reading the parts of a mapped grant that change while programs run. */
#ifndef VGPU_GRANT_LIVE_H
#define VGPU_GRANT_LIVE_H

#include "region.h"

/* Each copies a CU set and its check. False if it saw half of a change, or the grant is damaged. */
bool vgpu_grant_read_cus(const struct vgpu_grant_gpu *entry, struct vgpu_mask *cus, uint32_t *check);
bool vgpu_grant_read_loan(const struct vgpu_grant_gpu *entry, struct vgpu_mask *cus, uint32_t *check);

/* Whether this is the set of a best-effort slice. */
bool vgpu_grant_means_no_cus(const struct vgpu_grant *grant, const struct vgpu_mask *cus);

bool vgpu_grant_loans_hold(const struct vgpu_grant *grant, uint64_t now_ns);

#endif
