"""Each GPU's use over the last hour, in memory. Prometheus is the place for anything longer."""

from __future__ import annotations

from collections import deque

from vgpu.usage.snapshot import TIMELINE_SECONDS, Point, Snapshot

STEP_SECONDS = 10


class Timeline:
    def __init__(self) -> None:
        self.points: dict[str, deque[Point]] = {}
        """By GPU: the latest figures of each step in which there was a snapshot."""

    def add(self, snapshot: Snapshot) -> None:
        now = snapshot.taken_at
        self.points = {gpu.id: self.points.get(gpu.id, deque()) for gpu in snapshot.gpus}
        for gpu in snapshot.gpus:
            points = self.points[gpu.id]
            # Replace this step's point, and any later ones if the clock was set back.
            while points and points[-1].at // STEP_SECONDS >= now // STEP_SECONDS:
                points.pop()
            points.append(Point(now, gpu.booked_bytes, gpu.used_bytes, gpu.busy_percent))
            while points[0].at < now - TIMELINE_SECONDS:
                points.popleft()
