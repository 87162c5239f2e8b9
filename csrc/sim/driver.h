/* The driver's side of one process. Functions that serve a call return 0 or a negative errno. */
#ifndef VGPU_SIM_DRIVER_H
#define VGPU_SIM_DRIVER_H

#include "books.h"

/* process.c */
struct process {
    pthread_mutex_t lock;
    u32 claimed_owner; /* kept for the next attempt if joining fails */
    u32 owner;         /* 0 until it joins the books */
    u64 first_open;    /* descriptors opened before this were inherited */
};

const char *machine_folder(void);
const struct machine *this_machine(void);
struct process *joined_process(void);
int process_join(void);

/* paths.c */
const char *redirect(const char *path, char buffer[PATH_MAX]);
const char *redirect_at(int folder_fd, const char *path, char buffer[PATH_MAX]);
bool absolute_path(int folder_fd, const char *name, char path[PATH_MAX]);
const char *inside_sysroot(const char *path);
bool is_in_simulated_sysfs(int fd);
const char *opened_node(const char *link, char buffer[PATH_MAX]);

/* devices.c */
struct device_file {
    int gpu; /* -1 for /dev/kfd */
    u64 serial;
};

int device_open(const char *path, int flags);
dev_t device_number(mode_t mode, u64 bytes);
bool device_identify(int fd, struct device_file *file);
bool device_at_offset(u64 offset, struct device_file *file);
int device_ioctl(const struct device_file *file, unsigned long request, void *argument);
void *device_mmap(const struct device_file *file, void *address, u64 bytes, int flags, u64 offset);

/* fdinfo.c */
void fdinfo_show_memory_under(const struct device_file *file);
int fdinfo_open(int folder_fd, const char *path, int flags);

/* kfd.c and drm.c */
int kfd_ioctl(u32 number, union arguments *arguments);
int drm_ioctl(const struct device_file *file, u32 number, union arguments *arguments);

/* buffers.c. All but the last two need the process's lock. */
void buffers_reset(struct buffer *storage);
struct usage *own_usage(u32 gpu);
int buffer_create(u32 gpu, u64 bytes, u32 flags, enum origin origin, struct buffer **created);
int buffer_import(struct ipc_token token, struct buffer **imported);
int buffer_import_dmabuf(int fd, struct buffer **imported);
int buffer_share(struct buffer *buffer);
int buffer_export_dmabuf(struct buffer *buffer, int flags);
void buffer_drop_handle(struct buffer *buffer);
u64 buffer_mmap_offset(const struct buffer *buffer);
int buffer_map_reserved(struct buffer *buffer, u64 address, u64 offset, u64 bytes);
void *buffers_mmap(void *address, u64 bytes, int flags, u64 offset);
bool buffers_find(u64 address, struct buffer *copy);

/* kfd_memory.c and gem.c */
void kfd_memory_reset(void);
int kfd_memory_ioctl(u32 number, union arguments *arguments);
u8 *host_address(u64 gpu_address);
void gem_reset(void);
int gem_ioctl(const struct device_file *file, u32 number, union arguments *arguments);

/* svm.c */
void svm_reset(void);
int svm_ioctl(struct svm_call *call);
int svm_set_xnack_mode(int32_t *mode);
void svm_unmapped(u64 start, u64 bytes);

/* events.c */
void events_reset(void);
int events_ioctl(u32 number, union arguments *arguments);
void event_fire(u32 id);

/* queues.c */
void queues_reset(void);
int queues_ioctl(u32 number, union arguments *arguments);

#endif
