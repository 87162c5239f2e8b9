/* An allocation that does not fit asks the agent for a loan, or for the memory that its slice has lent, and waits. */
#ifndef VGPU_LOANS_H
#define VGPU_LOANS_H

#include "grant/process.h"

struct loan_request {
    struct gpu *gpu;
    size_t depth;
    enum owner owner;
    uint64_t bytes; /* on top of the slice's use */
    bool (*try_again)(const struct loan_request *request);
    void *context;
};

/* Gives SHORTAGE_NONE once `try_again` has succeeded, or else why the request cannot be met. */
enum shortage loans_wait(const struct loan_request *request);

#endif
