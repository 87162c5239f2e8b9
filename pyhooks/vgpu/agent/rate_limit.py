"""A bound on how often something happens that still allows bursts."""

import time


class RateLimit:
    """A token bucket: it refills at a steady rate, up to `most`. Spending may overdraw it."""

    def __init__(self, most: float, per_second: float) -> None:
        self._most = self._left = most
        self._per_second = per_second
        self._counted_at = time.monotonic()

    def left(self) -> float:
        now = time.monotonic()
        self._left = min(self._most, self._left + (now - self._counted_at) * self._per_second)
        self._counted_at = now
        return self._left

    def spend(self, amount: float) -> None:
        self._left = self.left() - amount

    def refill(self) -> None:
        self._left = self._most

    def seconds_until(self, amount: float = 0) -> float:
        """How long it takes until so much is left."""
        return max(0.0, amount - self.left()) / self._per_second
