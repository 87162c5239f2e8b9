"""Renewing a grant's loans, such that an agent which is stopped at any instruction revives none that lapsed.

Others may book lapsed memory a second after the lapse. So one write extends the loans by a second at most,
and only while they hold: however late it lands, it has run out by the time that anyone else may act.
"""

from __future__ import annotations

import time

from vgpu.registry.entry import LOAN_MARGIN_SECONDS
from vgpu_shim import Grant, changes
from vgpu_shim.grant import LOAN_SECONDS

_LOAN_NS = int(LOAN_SECONDS * 1e9)
_STEP_NS = int(LOAN_MARGIN_SECONDS * 1e9)


def renew(file: int, grant: Grant, now_ns: int, recall_seconds: float | None = None) -> bool:
    """`now_ns` is from before `grant` was read.

    False if it has lapsed with memory on loan. Only a transaction can renew it then.
    """
    if not any(one.loans.borrowed_bytes or one.loans.borrowed_cu_mask for one in grant.gpus):
        changes.renew_loans(file, now_ns, recall_seconds)
        return True
    seen_at_ns = grant.agent_seen_at_ns
    while abs(time.time_ns() - seen_at_ns) < _LOAN_NS:
        seen_at_ns = min(now_ns, seen_at_ns + _STEP_NS)
        changes.renew_loans(file, seen_at_ns, recall_seconds)
        if seen_at_ns == now_ns:
            return True
    take_back_cus(file, grant)
    if any(one.loans.borrowed_bytes for one in grant.gpus):
        return False
    changes.renew_loans(file, now_ns, recall_seconds)
    return True


def expire(file: int, grant: Grant) -> None:
    """Ends the loans now. Memory that the slice holds stays booked."""
    take_back_cus(file, grant)
    changes.renew_loans(file, min(grant.agent_seen_at_ns, time.time_ns() - _LOAN_NS))


def take_back_cus(file: int, grant: Grant) -> None:
    for one in grant.gpus:
        if one.loans.borrowed_cu_mask:
            changes.set_borrowed_cus(file, one.gpu_id, 0)
            one.loans = one.loans._replace(borrowed_cu_mask=0)
