/* Names the processes that fill a card, from KFD's list. */
#ifndef VGPU_HOLDERS_H
#define VGPU_HOLDERS_H

#include "grant/process.h"
#include "text.h"

/* Appends "; PID 7 (python, uid 1000) holds 60 GiB" for the few that hold most, apart from this slice's own. It appends
 * nothing if KFD shows none. */
void holders_describe(const struct library *library, const struct gpu *gpu, struct vgpu_text *text);

#endif
