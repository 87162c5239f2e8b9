/* Tells the ledger and the user what a limit refused, and the user what the card did. */
#ifndef VGPU_REFUSALS_H
#define VGPU_REFUSALS_H

#include "grant/process.h"

/* Inside an allocating call of the application's, the refusal only goes into the thread's mark. */
void refusals_note(struct refusal refusal);
void refusals_report(const struct refusal *refusal);

#endif
