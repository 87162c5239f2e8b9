/* Device nodes and their descriptors.
 *
 * A node is a regular file with the sticky bit, whose size says which node it is (vgpu.simulator.tree).
 * An open node is recognised by its file offset, set far past the end. The offset follows the
 * descriptor through dup and fork, as the driver's private data does, so those calls need no hook.
 */
#include "driver.h"

#include <sys/ioctl.h>
#include <sys/sysmacros.h>

#define KFD_NODE_BYTES 8192
#define DRM_NODE_BYTES 4096 /* plus the minor */
#define KFD_MAJOR 235

/* An offset: a mark, the GPU plus one, a serial number. It stays below ext4's largest file. */
#define OFFSET_MARK 0x5dULL
#define MARK_SHIFT 36
#define GPU_SHIFT 28
#define SERIAL_MASK ((1ULL << GPU_SHIFT) - 1)

/* The device that a file of this mode and size stands for, or 0. */
dev_t device_number(mode_t mode, u64 bytes)
{
    if (!S_ISREG(mode) || !(mode & S_ISVTX) || !machine_folder()) {
        return 0;
    }
    if (bytes == KFD_NODE_BYTES) {
        return makedev(KFD_MAJOR, 0);
    }
    return bytes >= DRM_NODE_BYTES && bytes < KFD_NODE_BYTES ? makedev(DRM_MAJOR, bytes - DRM_NODE_BYTES) : 0;
}

static int find_drm_node(const struct machine *machine, u32 node_minor)
{
    for (u32 gpu = 0; gpu < machine->gpu_count; gpu++) {
        u32 render_minor = machine->gpus[gpu].render_minor;
        if (node_minor == render_minor || node_minor == render_minor - 128) {
            return (int)gpu;
        }
    }
    return -1;
}

/* A switch takes the lock and then looks for processes, so one of the two always sees the other. */
static int open_kfd(const struct machine *machine)
{
    int result = machine_is_kfd_locked(machine) ? -EINVAL : process_join();
    return result == 0 && machine_is_kfd_locked(machine) ? -EINVAL : result;
}

static int mark_descriptor(int fd)
{
    struct stat status;
    dev_t device = kernel_fstat(fd, &status) == 0 ? device_number(status.st_mode, (u64)status.st_size) : 0;
    if (!device) {
        return 0;
    }
    const struct machine *machine = this_machine();
    if (!machine) {
        return -ENODEV;
    }
    int gpu = -1;
    int result;
    if (major(device) == DRM_MAJOR) {
        gpu = find_drm_node(machine, minor(device));
        result = gpu < 0 ? -ENOENT : 0; /* the node of a partition that the present mode lacks */
    } else {
        result = open_kfd(machine);
    }
    u64 serial = FETCH_ADD(&machine->books->opens, 1) & SERIAL_MASK;
    u64 offset = OFFSET_MARK << MARK_SHIFT | (u64)(gpu + 1) << GPU_SHIFT | serial;
    return result == 0 && lseek(fd, (off_t)offset, SEEK_SET) < 0 ? -errno : result;
}

/* Opens anything under the machine's dev/. Returns a descriptor or a negative errno. */
int device_open(const char *path, int flags)
{
    /* Always read-only underneath, so that a stray write cannot damage the node. */
    if ((flags & O_ACCMODE) != O_RDONLY && syscall(SYS_faccessat, AT_FDCWD, path, W_OK) != 0) {
        return -errno;
    }
    int fd = kernel_open(AT_FDCWD, path, flags & ~(O_ACCMODE | O_CREAT | O_TRUNC), 0);
    if (fd < 0) {
        return -errno;
    }
    int result = flags & O_PATH ? 0 : mark_descriptor(fd);
    if (result != 0) {
        close(fd);
        return result;
    }
    return fd;
}

bool device_at_offset(u64 offset, struct device_file *file)
{
    const struct machine *machine = offset >> MARK_SHIFT == OFFSET_MARK ? this_machine() : NULL;
    file->gpu = (int)(offset >> GPU_SHIFT & 0xff) - 1;
    file->serial = offset & SERIAL_MASK;
    return machine && file->gpu < (int)machine->gpu_count;
}

bool device_identify(int fd, struct device_file *file)
{
    int saved_errno = errno;
    bool is_device = machine_folder() && device_at_offset((u64)lseek(fd, 0, SEEK_CUR), file);
    errno = saved_errno;
    return is_device;
}

/* As in the kernel, /dev/kfd serves only the process that opened it. */
static bool is_own(const struct device_file *file)
{
    const struct process *process = joined_process();
    return process && ((file->serial - process->first_open) & SERIAL_MASK) < SERIAL_MASK / 2;
}

static int injected_fault(struct fault *fault)
{
    u64 delay_ns = LOAD(&fault->delay_ns);
    if (delay_ns) {
        struct timespec left = timespec_of(delay_ns);
        while (nanosleep(&left, &left) != 0 && errno == EINTR) {
        }
    }
    u32 failures = LOAD(&fault->failures_left);
    while (failures > 0) {
        if (SWAP_IF(&fault->failures_left, &failures, failures - 1)) {
            return -(int)fault->error;
        }
    }
    return 0;
}

static int serve(const struct device_file *file, u32 number, union arguments *arguments)
{
    struct books *books = this_machine()->books;
    if (file->gpu >= 0) {
        int fault = injected_fault(&books->drm_faults[number]);
        return fault ? fault : drm_ioctl(file, number, arguments);
    }
    if (!is_own(file)) {
        return -EBADF;
    }
    bool host_memory = number == KFD_ALLOC_MEMORY_OF_GPU && !(arguments->alloc_memory.flags & ALLOC_VRAM);
    int fault = host_memory ? 0 : injected_fault(&books->kfd_faults[number]);
    return fault ? fault : kfd_ioctl(number, arguments);
}

static bool tracing;

__attribute__((constructor)) static void read_trace_setting(void)
{
    const char *value = getenv("VGPU_SIM_TRACE");
    tracing = value && strcmp(value, "1") == 0;
}

static void trace(unsigned long request, const union arguments *arguments, int result)
{
    const char *name = call_name(_IOC_TYPE(request), _IOC_NR(request));
    char detail[64] = "";
    if (_IOC_TYPE(request) == KFD_TYPE && _IOC_NR(request) == KFD_ALLOC_MEMORY_OF_GPU) {
        (void)snprintf(detail, sizeof detail, " of %llu bytes, flags %#x",
                       (unsigned long long)arguments->alloc_memory.bytes, arguments->alloc_memory.flags);
    }
    warn("pid %d: %s (%#x)%s: %s", getpid(), name ? name : "unknown call", (u32)request, detail,
         result ? strerror(-result) : "ok");
}

/* Like the kernel, this goes by the call's number and accepts any size of argument. */
int device_ioctl(const struct device_file *file, unsigned long request, void *argument)
{
    union arguments arguments;
    size_t bytes = smaller(_IOC_SIZE(request), sizeof arguments);
    if (_IOC_TYPE(request) != (file->gpu < 0 ? KFD_TYPE : DRM_TYPE)) {
        return -ENOTTY;
    }
    if (!argument) {
        return -EFAULT;
    }
    memset(&arguments, 0, sizeof arguments);
    memcpy(&arguments, argument, bytes);
    int result = serve(file, _IOC_NR(request), &arguments);
    if (tracing) {
        trace(request, &arguments, result);
    }
    if (_IOC_DIR(request) & _IOC_READ) {
        memcpy(argument, &arguments, bytes);
    }
    return result;
}

void *device_mmap(const struct device_file *file, void *address, u64 bytes, int flags, u64 offset)
{
    if (file->gpu >= 0) {
        return buffers_mmap(address, bytes, flags, offset);
    }
    /* Doorbells and registers: nothing listens, since the engine watches the queues themselves. */
    return kernel_mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (flags & MAP_FIXED), -1,
                       0);
}
