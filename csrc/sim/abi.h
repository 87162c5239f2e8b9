/* The parts of the KFD and amdgpu DRM interfaces that the simulator serves. */
#ifndef VGPU_SIM_ABI_H
#define VGPU_SIM_ABI_H

#include "base.h"

#define KFD_TYPE 'K'
#define DRM_TYPE 'd'
#define DRM_MAJOR 226
#define CALL_NUMBERS 256

/* The names are also those by which a test injects a fault. */
#define KFD_CALLS(CALL) \
    CALL(GET_VERSION, 0x01) \
    CALL(CREATE_QUEUE, 0x02) \
    CALL(DESTROY_QUEUE, 0x03) \
    CALL(SET_MEMORY_POLICY, 0x04) \
    CALL(GET_CLOCK_COUNTERS, 0x05) \
    CALL(UPDATE_QUEUE, 0x07) \
    CALL(CREATE_EVENT, 0x08) \
    CALL(DESTROY_EVENT, 0x09) \
    CALL(SET_EVENT, 0x0a) \
    CALL(RESET_EVENT, 0x0b) \
    CALL(WAIT_EVENTS, 0x0c) \
    CALL(SET_SCRATCH_BACKING_VA, 0x11) \
    CALL(GET_TILE_CONFIG, 0x12) \
    CALL(SET_TRAP_HANDLER, 0x13) \
    CALL(GET_PROCESS_APERTURES_NEW, 0x14) \
    CALL(ACQUIRE_VM, 0x15) \
    CALL(ALLOC_MEMORY_OF_GPU, 0x16) \
    CALL(FREE_MEMORY_OF_GPU, 0x17) \
    CALL(MAP_MEMORY_TO_GPU, 0x18) \
    CALL(UNMAP_MEMORY_FROM_GPU, 0x19) \
    CALL(SET_CU_MASK, 0x1a) \
    CALL(GET_DMABUF_INFO, 0x1c) \
    CALL(IMPORT_DMABUF, 0x1d) \
    CALL(ALLOC_QUEUE_GWS, 0x1e) \
    CALL(SVM, 0x20) \
    CALL(SET_XNACK_MODE, 0x21) \
    CALL(AVAILABLE_MEMORY, 0x23) \
    CALL(EXPORT_DMABUF, 0x24) \
    CALL(RUNTIME_ENABLE, 0x25) \
    CALL(IPC_IMPORT_HANDLE, 0x80) \
    CALL(IPC_EXPORT_HANDLE, 0x81)

#define DRM_CALLS(CALL) \
    CALL(VERSION, 0x00) \
    CALL(GET_CLIENT, 0x05) \
    CALL(GEM_CLOSE, 0x09) \
    CALL(PRIME_HANDLE_TO_FD, 0x2d) \
    CALL(PRIME_FD_TO_HANDLE, 0x2e) \
    CALL(GEM_CREATE, 0x40) \
    CALL(GEM_MMAP, 0x41) \
    CALL(INFO, 0x45) \
    CALL(GEM_METADATA, 0x46) \
    CALL(GEM_WAIT_IDLE, 0x47) \
    CALL(GEM_VA, 0x48) \
    CALL(GEM_OP, 0x50)

#define KFD_NUMBER(name, number) KFD_##name = (number),
#define DRM_NUMBER(name, number) DRM_##name = (number),
enum { KFD_CALLS(KFD_NUMBER) };
enum { DRM_CALLS(DRM_NUMBER) };

/* NULL for a call that is not served. */
static inline const char *call_name(u32 type, u32 number)
{
#define NAME_AT(name, number) [number] = #name,
    static const char *const kfd_names[CALL_NUMBERS] = {KFD_CALLS(NAME_AT)};
    static const char *const drm_names[CALL_NUMBERS] = {DRM_CALLS(NAME_AT)};
    return type == KFD_TYPE ? kfd_names[number] : drm_names[number];
}

enum {
    ALLOC_VRAM = 1 << 0,
    ALLOC_GTT = 1 << 1,
    ALLOC_USERPTR = 1 << 2,
    ALLOC_DOORBELL = 1 << 3,
    ALLOC_MMIO = 1 << 4,
    ALLOC_KINDS = 0x1f,
    ALLOC_AQL_QUEUE = 1 << 27,
    ALLOC_PUBLIC = 1 << 29,
};

enum { QUEUE_PM4, QUEUE_SDMA, QUEUE_AQL, QUEUE_SDMA_XGMI, QUEUE_SDMA_BY_ENGINE };
enum { GEM_DOMAIN_GTT = 2, GEM_DOMAIN_VRAM = 4 };

#define CU_MASK_WORDS 32

struct create_queue {
    u64 ring, write_pointer, read_pointer, doorbell_offset;
    u32 ring_bytes, gpu_id, type, percentage, priority, queue_id;
};

struct update_queue {
    u64 ring;
    u32 queue_id, ring_bytes, percentage, priority;
};

struct set_cu_mask {
    u32 queue_id, bit_count;
    u64 words;
};

struct create_event {
    u64 page_offset;
    u32 trigger_data, type, auto_reset, node, id, slot;
};

struct event_data {
    u64 last_age;
    u64 exception[4];
    u32 id, padding;
};

struct wait_events {
    u64 events;
    u32 count, wait_for_all, timeout_ms, result;
};

struct clock_counters {
    u64 gpu, cpu, system, system_hz;
};

struct aperture {
    u64 lds_base, lds_limit, scratch_base, scratch_limit, gpuvm_base, gpuvm_limit;
    u32 gpu_id, padding;
};

struct get_apertures {
    u64 apertures;
    u32 count;
};

struct acquire_vm {
    u32 drm_fd, gpu_id;
};

struct tile_config {
    u64 tiles, macro_tiles;
    u32 tile_count, macro_tile_count, gpu_id, address_config, banks, ranks;
};

struct alloc_memory {
    u64 address, bytes, handle, mmap_offset;
    u32 gpu_id, flags;
};

struct map_memory {
    u64 handle, gpu_ids;
    u32 count, done;
};

struct available_memory {
    u64 bytes;
    u32 gpu_id;
};

struct export_dmabuf {
    u64 handle;
    u32 flags;
    int fd;
};

struct dmabuf_info {
    u64 bytes, metadata;
    u32 metadata_bytes, gpu_id, flags;
    int fd;
};

struct import_dmabuf {
    u64 address, handle;
    u32 gpu_id;
    int fd;
};

struct ipc_token {
    u64 serial, index;
};

struct ipc_export {
    u64 handle;
    struct ipc_token token;
    u32 gpu_id, flags;
};

struct ipc_import {
    u64 handle, address, mmap_offset;
    struct ipc_token token;
    u32 gpu_id, flags;
};

struct svm_call {
    u64 address, bytes;
    u32 operation, count;
    struct svm_attribute {
        u32 type, value;
    } attributes[136]; /* one for each of 128 GPUs, and the others */
};

struct drm_text {
    u64 length, characters;
};

struct drm_version {
    int major, minor, patch;
    struct drm_text name, date, description;
};

struct drm_info {
    u64 answer;
    u32 answer_bytes, query;
    u32 selector, register_count; /* the first is a sensor, an engine or a register */
};

struct drm_device_info {
    u32 device_id, chip_revision, external_revision, pci_revision, family;
    u32 shader_engines, arrays_per_engine, counter_khz;
    u64 engine_khz, memory_khz;
    u32 cus, unused[21];
    u64 flags, first_address, last_address;
    u32 address_alignment, fragment_bytes, gart_page_bytes;
    u32 unused_tail[67];
};

struct prime_handle {
    u32 handle, flags;
    int fd;
};

struct gem_create {
    u64 bytes, alignment, domains, flags; /* the handle comes back in place of `bytes` */
};

struct gem_metadata {
    u32 handle, operation;
    struct buffer_metadata {
        u64 flags, tiling;
        u32 bytes, words[64];
    } data;
};

struct gem_op {
    u32 handle, operation;
    u64 value;
};

struct gem_va {
    u32 handle, padding, operation, flags;
    u64 address, offset, bytes;
};

/* Any call's argument, copied in and zero-extended as the kernel does. */
union arguments {
    u32 number; /* the calls that take only an id or a GEM handle */
    u32 version[2];
    int32_t xnack;
    u64 wide_number; /* a KFD handle going in, an mmap offset coming out */
    struct create_queue create_queue;
    struct update_queue update_queue;
    struct set_cu_mask set_cu_mask;
    struct create_event create_event;
    struct wait_events wait_events;
    struct clock_counters clock_counters;
    struct get_apertures get_apertures;
    struct acquire_vm acquire_vm;
    struct tile_config tile_config;
    struct alloc_memory alloc_memory;
    struct map_memory map_memory;
    struct available_memory available_memory;
    struct export_dmabuf export_dmabuf;
    struct dmabuf_info dmabuf_info;
    struct import_dmabuf import_dmabuf;
    struct ipc_export ipc_export;
    struct ipc_import ipc_import;
    struct svm_call svm;
    struct drm_version drm_version;
    struct drm_info drm_info;
    struct prime_handle prime_handle;
    struct gem_create gem_create;
    struct gem_metadata gem_metadata;
    struct gem_op gem_op;
    struct gem_va gem_va;
};

#endif
