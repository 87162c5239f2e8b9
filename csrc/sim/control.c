/* What vgpu.simulator calls, having loaded this library as an ordinary one: the books as JSON, and
 * the knobs for tests. So only C knows the layout. Calls return 0 or a negative errno. */
#include "books.h"

#define NUMBER(value) ((unsigned long long)(value))

EXPORT int vgpusim_open(const char *folder, struct machine **opened);
EXPORT void vgpusim_close(struct machine *machine);
EXPORT int vgpusim_write_books(const struct machine *machine, int fd);
EXPORT int vgpusim_write_buffers(const struct machine *machine, int fd);
EXPORT int vgpusim_refresh_sysfs(const struct machine *machine);
EXPORT int vgpusim_reset(const struct machine *machine, bool even_if_in_use);
EXPORT int vgpusim_note_switch(const struct machine *machine);
EXPORT int vgpusim_reset_peaks(const struct machine *machine);
EXPORT int vgpusim_hold_for_graphics(const struct machine *machine, u32 gpu, u64 bytes);
EXPORT int vgpusim_fail(const struct machine *machine, const char *call, u32 error, u32 count);
EXPORT int vgpusim_delay(const struct machine *machine, const char *call, u64 delay_ns);

/* `folder` must stay valid until the machine is closed. */
int vgpusim_open(const char *folder, struct machine **opened)
{
    struct machine *machine = calloc(1, sizeof *machine);
    int result = machine ? machine_open(machine, folder) : -ENOMEM;
    if (result != 0) {
        free(machine);
        return result;
    }
    *opened = machine;
    return 0;
}

void vgpusim_close(struct machine *machine)
{
    machine_close(machine);
    free(machine);
}

/* Each record is one line: a JSON array that starts with its kind. */
static void write_gpus(const struct machine *machine, FILE *out)
{
    for (u32 index = 0; index < machine->gpu_count; index++) {
        const struct gpu *gpu = &machine->gpus[index];
        const struct gpu_books *card = &machine->books->gpus[index];
        u64 vram_bytes = books_vram_bytes(machine, index);
        (void)fprintf(out, "[\"gpu\",%u,%u,%u,%u,%u,%llu,%llu,%llu,%llu,%llu,%llu,%llu]\n", index, gpu->id,
                      gpu->render_minor, gpu->cus, gpu->xcds, NUMBER(gpu->total_bytes), NUMBER(vram_bytes),
                      NUMBER(LOAD(&card->peak_bytes)), NUMBER(card->graphics_bytes), NUMBER(card->refusals),
                      NUMBER(card->mask_changes), NUMBER(card->queue_updates));
    }
}

static void write_processes(const struct machine *machine, FILE *out)
{
    const struct books *books = machine->books;
    u64 namespace = pid_namespace();
    for (u32 slot = 0; slot < books_slot_extent(books); slot++) {
        u32 owner = books_slot_owner(books, slot);
        if (!owner) {
            continue;
        }
        (void)fprintf(out, "[\"process\",%u,%u,%llu", owner, books_visible_pid(machine, slot, namespace),
                      NUMBER(books->processes[slot].live_buffers));
        for (u32 gpu = 0; gpu < machine->gpu_count; gpu++) {
            const struct usage *usage = &books->usage[gpu][slot];
            (void)fprintf(out, ",%llu,%llu", NUMBER(books_process_bytes(books, slot, gpu)),
                          NUMBER(LOAD(&usage->peak_bytes)));
        }
        (void)fputs("]\n", out);
    }
}

static void write_queues(const struct books *books, FILE *out)
{
    u64 queue_count = LOAD(&books->queue_count);
    for (u32 index = 0; index < smaller(queue_count, MAX_QUEUE_RECORDS); index++) {
        const struct queue_record *queue = &books->queues[index];
        u32 owner = LOAD(&queue->owner);
        if (owner) {
            bool computes = queue->type == QUEUE_AQL || queue->type == QUEUE_PM4;
            (void)fprintf(out, "[\"queue\",%u,%u,%u,%u,\"%s\",%u,%u,%llu,%llu,%llu,%llu]\n", index + 1, owner,
                          queue->pid, queue->gpu, computes ? "compute" : "sdma", queue->priority, queue->destroyed,
                          NUMBER(queue->launches), NUMBER(queue->skipped_blits), NUMBER(queue->unmasked.packets),
                          NUMBER(queue->unmasked.cu_ns));
        }
    }
    u64 mask_count = LOAD(&books->mask_count);
    for (u32 index = 0; index < smaller(mask_count, MAX_MASK_RECORDS); index++) {
        const struct mask_record *mask = &books->masks[index];
        (void)fprintf(out, "[\"mask\",%u,", LOAD(&mask->queue));
        (void)fprintf(out, "%llu,%llu,%llu,\"", NUMBER(mask->work.packets), NUMBER(mask->work.cu_ns),
                      NUMBER(mask->at_ns));
        for (u32 word = CU_MASK_WORDS; word > 0; word--) {
            (void)fprintf(out, "%08x", mask->words[word - 1]);
        }
        (void)fputs("\"]\n", out);
    }
    u64 pause_count = LOAD(&books->pause_count);
    for (u32 index = 0; index < smaller(pause_count, MAX_PAUSE_RECORDS); index++) {
        const struct pause_record *pause = &books->pauses[index];
        u32 queue = LOAD(&pause->queue);
        (void)fprintf(out, "[\"pause\",%u,%llu,%s]\n", queue, NUMBER(pause->at_ns), pause->paused ? "true" : "false");
    }
    if (queue_count > MAX_QUEUE_RECORDS || mask_count > MAX_MASK_RECORDS || pause_count > MAX_PAUSE_RECORDS) {
        (void)fputs("[\"overflow\"]\n", out);
    }
}

static FILE *open_copy(int fd)
{
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return copy < 0 ? NULL : fdopen(copy, "w");
}

int vgpusim_write_books(const struct machine *machine, int fd)
{
    FILE *out = open_copy(fd);
    if (!out) {
        return -errno;
    }
    write_gpus(machine, out);
    write_processes(machine, out);
    write_queues(machine->books, out);
    return fclose(out) == 0 ? 0 : -errno;
}

static const char *kind_of(u32 flags)
{
    static const char *const kinds[] = {"vram", "gtt", "userptr", "doorbell", "mmio"};
    return kinds[__builtin_ctz(flags | ALLOC_MMIO)];
}

static void write_buffers_of(const struct machine *machine, u32 slot, u32 pid, FILE *out)
{
    struct buffer buffer;
    int fd = machine_open_file(machine, PROCESS_FILES, slot, O_RDONLY | O_CLOEXEC);
    FILE *in = fd < 0 ? NULL : fdopen(fd, "r");
    if (!in) {
        return;
    }
    u32 extent = machine->books->processes[slot].buffer_extent;
    for (u32 number = 0; number < extent && fread(&buffer, sizeof buffer, 1, in) == 1; number++) {
        if (buffer.link == TABLE_IN_USE && buffer.bytes > 0) {
            (void)fprintf(out, "[\"buffer\",%u,%u,%llu,\"%s\",%u,%llu,%s]\n", pid, buffer.gpu, NUMBER(buffer.bytes),
                          kind_of(buffer.flags), buffer.flags, NUMBER(buffer.address),
                          buffer.origin == ORIGIN_IMPORT ? "true" : "false");
        }
    }
    (void)fclose(in);
}

int vgpusim_write_buffers(const struct machine *machine, int fd)
{
    FILE *out = open_copy(fd);
    if (!out) {
        return -errno;
    }
    u64 namespace = pid_namespace();
    for (u32 slot = 0; slot < books_slot_extent(machine->books); slot++) {
        if (books_slot_owner(machine->books, slot)) {
            write_buffers_of(machine, slot, books_visible_pid(machine, slot, namespace), out);
        }
    }
    return fclose(out) == 0 ? 0 : -errno;
}

int vgpusim_refresh_sysfs(const struct machine *machine)
{
    return sysfs_refresh(machine);
}

int vgpusim_reset(const struct machine *machine, bool even_if_in_use)
{
    for (u32 slot = 0; !even_if_in_use && slot < books_slot_extent(machine->books); slot++) {
        if (books_slot_owner(machine->books, slot)) {
            return -EBUSY;
        }
    }
    for (u32 slot = 0; slot < books_slot_extent(machine->books); slot++) {
        machine_remove_file(machine, PROCESS_FILES, slot);
    }
    for (u32 index = 0; index < smaller(machine->books->shared_extent, MAX_SHARED_BUFFERS); index++) {
        machine_remove_file(machine, BUFFER_FILES, shared_token(machine, index).serial);
    }
    u64 switches = LOAD(&machine->books->switches);
    if (madvise(machine->books, sizeof(struct books), MADV_REMOVE) != 0) {
        memset(machine->books, 0, sizeof(struct books));
    }
    STORE(&machine->books->switches, switches);
    return sysfs_refresh(machine);
}

int vgpusim_note_switch(const struct machine *machine)
{
    FETCH_ADD(&machine->books->switches, 1);
    return sysfs_refresh(machine);
}

int vgpusim_reset_peaks(const struct machine *machine)
{
    struct books *books = machine->books;
    for (u32 gpu = 0; gpu < machine->gpu_count; gpu++) {
        STORE(&books->gpus[gpu].peak_bytes, 0);
        raise_to(&books->gpus[gpu].peak_bytes, books_vram_bytes(machine, gpu));
        for (u32 slot = 0; slot < books_slot_extent(books); slot++) {
            STORE(&books->usage[gpu][slot].peak_bytes, books_process_bytes(books, slot, gpu));
        }
    }
    return 0;
}

int vgpusim_hold_for_graphics(const struct machine *machine, u32 gpu, u64 bytes)
{
    if (gpu >= machine->gpu_count) {
        return -ENODEV;
    }
    if (bytes > machine->gpus[gpu].total_bytes - books_vram_bytes(machine, gpu)) {
        return -ENOMEM;
    }
    STORE(&machine->books->gpus[gpu].graphics_bytes, bytes);
    return 0;
}

static bool is_named(u32 type, u32 number, const char *call)
{
    const char *name = call_name(type, number);
    return name && strcmp(name, call) == 0;
}

static struct fault *find_fault(struct books *books, const char *call)
{
    for (u32 number = 0; number < CALL_NUMBERS; number++) {
        if (is_named(KFD_TYPE, number, call)) {
            return &books->kfd_faults[number];
        }
        if (is_named(DRM_TYPE, number, call)) {
            return &books->drm_faults[number];
        }
    }
    return NULL;
}

int vgpusim_fail(const struct machine *machine, const char *call, u32 error, u32 count)
{
    struct fault *fault = find_fault(machine->books, call);
    if (!fault) {
        return -ENOSYS;
    }
    STORE(&fault->error, error);
    STORE(&fault->failures_left, count);
    return 0;
}

int vgpusim_delay(const struct machine *machine, const char *call, u64 delay_ns)
{
    struct fault *fault = find_fault(machine->books, call);
    if (!fault) {
        return -ENOSYS;
    }
    STORE(&fault->delay_ns, delay_ns);
    return 0;
}
