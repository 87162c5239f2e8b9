/* Keeps a buffer charged for as long as this process keeps it alive: by KFD handles, GEM handles or a dma-buf. */
#ifndef VGPU_BUFFERS_H
#define VGPU_BUFFERS_H

#include "budget.h"

void buffers_created(struct record_key handle, const struct charge *charge);

/* The driver reuses a handle the moment that it is closed, so its record comes out first. False if it has none. */
static inline bool buffers_closing(struct record_key handle, struct record *record)
{
    return records_take(handle, record);
}
void buffers_closed(const struct record *record, bool succeeded);

void buffers_exported(struct record_key handle, int dmabuf_fd);

/* Only a buffer that this process exported itself is of interest: imports are not charged. */
void buffers_imported(struct record_key handle, int dmabuf_fd);

/* Refunds buffers that only a dma-buf descriptor kept alive, if that has been closed. Nothing tells us when it is. */
void buffers_settle(void);

#endif
