"""Work that can wait shares the agent's wake-ups, since the first work after a sleep costs the most."""

_STEP_SECONDS = 0.2


def shared_wake_up(at: float) -> float:
    """The first one after `at`, by the monotonic clock."""
    return (at // _STEP_SECONDS + 1) * _STEP_SECONDS
