/* Keeps a buffer charged for as long as the slice keeps it alive: by KFD handles, GEM handles or a dma-buf. */
#ifndef VGPU_BUFFERS_H
#define VGPU_BUFFERS_H

#include "budget.h"

/* What all processes know a shared buffer by: its dma-buf, or the token of KFD's own IPC calls. */
struct shared_name {
    uint64_t id;   /* 0 if the descriptor is not open */
    int dmabuf_fd; /* -1 for a token */
};

struct shared_name buffers_name_of_dmabuf(int dmabuf_fd);
struct shared_name buffers_name_of_token(const uint64_t token[2]);

void buffers_created(struct record_key handle, const struct charge *charge);

/* The driver reuses a handle the moment that it is closed, so its record comes out first. False if it has none. */
static inline bool buffers_closing(struct record_key handle, struct record *record)
{
    return records_take(handle, record);
}
void buffers_closed(const struct record *record, bool succeeded);

void buffers_exported(struct record_key handle, struct shared_name name);

/* Call before an import. A buffer that another slice made stays that slice's to pay for. */
enum import_verdict { IMPORT_FOREIGN, IMPORT_HELD, IMPORT_REFUSED };
enum import_verdict buffers_importing(struct shared_name name);

/* Call after an import that was IMPORT_HELD. `handle` is NULL if it failed. */
void buffers_imported(const struct record_key *handle, struct shared_name name);

/* Refunds buffers that only a dma-buf descriptor kept alive, if that has been closed. Nothing tells us when it is. */
void buffers_settle(void);

#endif
