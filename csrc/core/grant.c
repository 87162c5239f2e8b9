#include "grant.h"

#include "size.h"

void vgpu_grant_init(struct vgpu_grant *grant, uint64_t ledger_id)
{
    __builtin_memset(grant, 0, vgpu_grant_bytes(0));
    grant->magic = VGPU_GRANT_MAGIC;
    grant->version = VGPU_GRANT_VERSION;
    grant->ledger_id = ledger_id;
    grant->overdraft_bytes = VGPU_OVERDRAFT_BYTES;
}

int vgpu_grant_write(int fd, const struct vgpu_grant *grant)
{
    return vgpu_file_write(fd, grant, vgpu_grant_bytes(grant->gpu_count), 0);
}

bool vgpu_grant_is_sound(const struct vgpu_grant *grant)
{
    return grant->gpu_count <= VGPU_MAX_GPUS && grant->priority <= VGPU_PRIORITY_LOW && grant->ledger_id &&
           !grant->name[sizeof grant->name - 1] && !grant->problem[sizeof grant->problem - 1] &&
           !grant->visible_devices[sizeof grant->visible_devices - 1];
}

int vgpu_grant_check(int fd, uint64_t offset, struct vgpu_grant_summary *summary)
{
    int64_t file_bytes =
        vgpu_file_read_head(fd, summary, sizeof *summary, offset, VGPU_GRANT_MAGIC, VGPU_GRANT_VERSION);
    if (file_bytes < 0)
        return (int)file_bytes;
    bool is_whole =
        summary->gpu_count <= VGPU_MAX_GPUS && (uint64_t)file_bytes >= offset + vgpu_grant_bytes(summary->gpu_count);
    return is_whole ? 0 : VGPU_ERROR_DAMAGED;
}

int vgpu_grant_read(int fd, uint64_t offset, struct vgpu_grant *grant)
{
    struct vgpu_grant_summary summary;
    int result = vgpu_grant_check(fd, offset, &summary);
    if (result < 0 || (result = vgpu_file_read(fd, grant, vgpu_grant_bytes(summary.gpu_count), offset)) < 0)
        return result;
    return grant->gpu_count == summary.gpu_count && vgpu_grant_is_sound(grant) ? 0 : VGPU_ERROR_DAMAGED;
}
