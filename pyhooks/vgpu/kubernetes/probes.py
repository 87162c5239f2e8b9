"""Files whose age answers the kubelet's probes, so that a driver needs no network listener."""

from __future__ import annotations

from pathlib import Path


def note_progress(folder: Path | None, is_ready: bool) -> None:
    """Call it at each turn of the main loop. The chart looks for `alive` and `ready`."""
    if folder is None:
        return
    (folder / "alive").touch()
    if is_ready:
        (folder / "ready").touch()
    else:
        (folder / "ready").unlink(missing_ok=True)
