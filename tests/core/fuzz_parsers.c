/* libFuzzer's target for every parser of csrc/core. The first byte chooses the parser. */
#define _GNU_SOURCE
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "grant.h"
#include "ledger.h"
#include "ledger_read.h"
#include "mask.h"
#include "size.h"
#include "visible.h"

enum { LEDGER_ID = 7, GPU_ID = 1234 };

static void fuzz_size(const char *string)
{
    uint64_t bytes;
    enum vgpu_size_result result = vgpu_size_parse(string, &bytes);
    if (result == VGPU_SIZE_OK) {
        char plain[32];
        uint64_t again;
        assert(bytes > 0 && bytes <= VGPU_MAX_SIZE_BYTES);
        assert(bytes >= VGPU_MIN_LIMIT_BYTES || strpbrk(string, "bkmgtBKMGT"));
        snprintf(plain, sizeof plain, "%luB", bytes);
        assert(vgpu_size_parse(plain, &again) == VGPU_SIZE_OK && again == bytes);
    } else if (result == VGPU_SIZE_WHOLE_GPU) {
        /* Nothing but a zero may mean no limit. */
        assert(bytes == VGPU_UNLIMITED && strchr(string, '0') && !strpbrk(string, "123456789"));
    } else {
        size_t capacity = 1 + strlen(string) * 7 % 200;
        char *hint = malloc(capacity);
        assert(bytes == 0 && vgpu_size_problem(result));
        vgpu_size_hint(string, hint, capacity);
        assert(strlen(hint) < capacity && !strpbrk(hint, "\033\n\r"));
        free(hint);
    }
}

static bool same_mask(struct vgpu_mask a, struct vgpu_mask b)
{
    return memcmp(&a, &b, sizeof a) == 0;
}

static void check_repair(const struct vgpu_mask *cus)
{
    static const struct vgpu_geometry cards[] = {{304, 8, false}, {228, 6, false}, {96, 1, true}, {256, 8, true}};
    for (size_t i = 0; i < COUNT_OF(cards); i++) {
        struct vgpu_mask all = vgpu_mask_first(cards[i].cu_count), grant = *cus;
        vgpu_mask_confine(&grant, &all, &cards[i]);
        assert(vgpu_mask_check(&grant, &cards[i]) == VGPU_MASK_OK);
        assert(vgpu_mask_check(cus, &cards[i]) != VGPU_MASK_OK || same_mask(grant, *cus));

        struct vgpu_mask stream = vgpu_mask_translate(cus, &grant);
        vgpu_mask_confine(&stream, &grant, &cards[i]);
        assert(vgpu_mask_check(&stream, &cards[i]) == VGPU_MASK_OK);
        assert(same_mask(vgpu_mask_common(&stream, &grant), stream));
    }
}

static void fuzz_mask(const char *string)
{
    struct vgpu_mask cus, gpus;
    enum vgpu_mask_result result = vgpu_mask_parse(string, 0, &cus, &gpus);
    assert(vgpu_mask_problem(result));
    /* A GPU that is named and has no CUs would run open. */
    assert(result != VGPU_MASK_OK || vgpu_mask_has(&gpus, 0) == (vgpu_mask_count(&cus) > 0));
}

static void fuzz_cu_list(const char *string)
{
    struct vgpu_mask cus, again;
    char text[8192];
    if (vgpu_mask_parse_list(string, &cus) != VGPU_MASK_OK)
        return;
    vgpu_mask_format(&cus, text, sizeof text);
    assert(vgpu_mask_parse_list(text, &again) == VGPU_MASK_OK && same_mask(cus, again));
    check_repair(&cus);
}

static void fuzz_visible(const char *string)
{
    static const uint64_t unique_ids[] = {0x1234567890abcdef, 0x1234000000000000, 0, 0xff, 0xff, UINT64_MAX};
    uint32_t selected[COUNT_OF(unique_ids)], seen = 0;
    uint32_t count = vgpu_visible_select(string, unique_ids, COUNT_OF(unique_ids), selected);
    assert(count <= COUNT_OF(unique_ids));
    for (uint32_t i = 0; i < count; i++) {
        assert(selected[i] < COUNT_OF(unique_ids) && !(seen >> selected[i] & 1));
        seen |= 1U << selected[i];
    }
    static const uint32_t own[] = {4, 1};
    count = vgpu_visible_select_in_slice(string, unique_ids, COUNT_OF(unique_ids), own, COUNT_OF(own), selected);
    assert(count <= COUNT_OF(own) && (count < 2 || selected[0] != selected[1]));
    for (uint32_t i = 0; i < count; i++)
        assert(selected[i] == own[0] || selected[i] == own[1]);
}

/* Random bytes never get past a magic number, so the input is a list of edits to a good file:
 * a part, two bytes of offset in it, then four bytes to write, or a cut if the part's top bit is set. */
static void damage(int fd, const uint64_t parts[4], const uint8_t *data, size_t size)
{
    for (; size >= 7; data += 7, size -= 7) {
        off_t offset = (off_t)(parts[data[0] & 3] + (data[1] | data[2] << 8));
        assert(data[0] & 0x80 ? ftruncate(fd, offset) == 0 : pwrite(fd, data + 3, 4, offset) == 4);
    }
}

static void fuzz_grant(const uint8_t *data, size_t size)
{
    static const uint64_t parts[] = {0, offsetof(struct vgpu_grant, name), offsetof(struct vgpu_grant, problem),
                                     offsetof(struct vgpu_grant, gpus)};
    static struct vgpu_grant grant;
    int fd = memfd_create("grant", 0);
    vgpu_grant_init(&grant, LEDGER_ID);
    grant.gpu_count = 2;
    memset(grant.gpus, 0, 2 * sizeof *grant.gpus);
    assert(vgpu_grant_write(fd, &grant) == 0);
    damage(fd, parts, data, size);
    int result = vgpu_grant_read(fd, 0, &grant);
    assert(result == 0 || vgpu_error_text(result));
    if (result == 0) {
        assert(grant.gpu_count <= VGPU_MAX_GPUS && strlen(grant.name) < sizeof grant.name);
        assert(strlen(grant.problem) < sizeof grant.problem);
        assert(strlen(grant.visible_devices) < sizeof grant.visible_devices);
        if (grant.gpu_count)
            check_repair(&grant.gpus[0].cus);
    }
    close(fd);
}

static void read_ledger(int fd)
{
    static struct vgpu_ledger_head head;
    static struct vgpu_column column;
    static struct vgpu_holdings holdings;
    static bool is_live[VGPU_MAX_SLOTS] = {true, true};
    struct vgpu_slot owner;
    struct vgpu_use use;
    if (vgpu_ledger_read_head(fd, &head) < 0)
        return;
    for (uint32_t i = 0; i < VGPU_MAX_GPUS && head.gpu_ids[i]; i++) {
        assert(vgpu_ledger_read_column(fd, i, head.slot_count, &column) == 0);
        if (column.totals.import_count)
            vgpu_ledger_add_unpaid(fd, i, head.slot_count, is_live, &column, &holdings);
        for (uint32_t slot = 0; slot < head.slot_count && slot < 4; slot++) {
            if (vgpu_ledger_read_slot(fd, slot, &owner) != 1 || !vgpu_ledger_use(&column, slot, &owner, &use))
                continue;
            assert(strlen(owner.name) < sizeof owner.name && use.overdraft_bytes <= use.runtime_bytes);
            assert(use.application_bytes + use.runtime_bytes + use.managed_bytes <= VGPU_COUNTER_BYTES);
        }
    }
}

/* As a process of the slice would: whatever the file holds, this must neither fault nor pass the ceiling. */
static void use_ledger(const char *path)
{
    struct vgpu_tenant tenant;
    struct vgpu_column *column;
    if (vgpu_ledger_open(&tenant, path, LEDGER_ID) < 0)
        return;
    if (vgpu_ledger_join(&tenant) == 0 && vgpu_ledger_claim(&tenant, GPU_ID, &column) == 0) {
        vgpu_ledger_reap(&tenant, column);
        uint64_t used_bytes = vgpu_ledger_reserve(&tenant, column, VGPU_USED, 3 * MIB, 16 * MIB);
        assert(used_bytes <= 16 * MIB);
        vgpu_ledger_note_use(&tenant, column, used_bytes);
        vgpu_ledger_note_spills(&tenant, column);
        vgpu_ledger_note_refusal(&tenant, column, (struct vgpu_refusal){.at_ns = 1});
    }
    munmap(tenant.ledger, sizeof *tenant.ledger);
    munmap(tenant.holdings, VGPU_MAX_GPUS * sizeof *tenant.holdings);
    close(tenant.fd);
}

/* A slot is held by a mapping that is meant to last as long as the process. */
static void drop_slots(void)
{
    char line[256];
    unsigned long start, end;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "/memfd:ledger") && sscanf(line, "%lx-%lx", &start, &end) == 2)
            munmap((void *)start, end - start);
    fclose(maps);
}

static void fuzz_ledger(const uint8_t *data, size_t size)
{
    const uint64_t parts[] = {0, offsetof(struct vgpu_ledger, slots), vgpu_column_offset(0),
                              vgpu_column_offset(1) - 0x8000};
    static unsigned runs;
    char path[32];
    int fd = memfd_create("ledger", 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    assert(vgpu_ledger_create(fd, LEDGER_ID) == 0);
    use_ledger(path);
    damage(fd, parts, data, size);
    read_ledger(fd);
    use_ledger(path);
    close(fd);
    if (++runs % 64 == 0)
        drop_slots();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size == 0)
        return 0;
    /* Its own allocation, so that reading past the terminator is caught. */
    char *string = strndup((const char *)data + 1, size - 1);
    switch (data[0]) {
    case 's':
        fuzz_size(string);
        break;
    case 'm':
        fuzz_mask(string);
        break;
    case 'c':
        fuzz_cu_list(string);
        break;
    case 'v':
        fuzz_visible(string);
        break;
    case 'g':
        fuzz_grant(data + 1, size - 1);
        break;
    case 'l':
        fuzz_ledger(data + 1, size - 1);
        break;
    }
    free(string);
    return 0;
}
