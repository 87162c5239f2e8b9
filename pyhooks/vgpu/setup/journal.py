"""What setup has changed. Each change is noted before it is made, so one that is cut short can be undone."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from vgpu.base import files
from vgpu.errors import VgpuError
from vgpu.setup.items import write_file

# Not in a folder of vgpu's, since it must be there before the first of those and after the last.
PATH = Path("/var/lib/vgpu-setup.json")


class Change(NamedTuple):
    before: str | None
    """The state before the first setup."""
    made: list[str]
    """The states that setup has given it. Any other is an admin's edit."""


class Journal:
    def __init__(self) -> None:
        self.changes: dict[Path, Change] = {}
        """The oldest first."""
        try:
            with files.unless_absent():
                for path, (before, made) in json.loads(PATH.read_bytes()).items():
                    self.changes[Path(path)] = Change(before and str(before), list(made))
        except (ValueError, TypeError, AttributeError) as error:
            raise VgpuError(
                f"{PATH} is damaged", "remove it; what setup made then counts as yours"
            ) from error

    def has_made(self, path: Path, state: str | None) -> bool:
        return path in self.changes and state in self.changes[path].made

    def note(self, path: Path, present: str | None, wanted: str) -> None:
        before = self.changes[path].before if path in self.changes else present
        self.changes[path] = Change(
            before, [wanted, *([present] if present and self.has_made(path, present) else [])]
        )
        self._save()

    def forget(self, path: Path) -> None:
        """It is saved by `close`, so that a full disk does not stop an undo midway."""
        self.changes.pop(path, None)

    def close(self) -> None:
        if self.changes:
            self._save()
        else:
            PATH.unlink(missing_ok=True)

    def _save(self) -> None:
        content = {str(path): change for path, change in self.changes.items()}
        write_file(PATH, json.dumps(content, indent=1).encode())
