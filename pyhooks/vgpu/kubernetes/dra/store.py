"""The claims that the kubelet has had prepared, on disk: it does not ask again when the driver restarts."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import NamedTuple

from vgpu.base import files
from vgpu.errors import VgpuError
from vgpu.kubernetes.dra.claim import Claim, read_claim

_log = logging.getLogger(__name__)


class Stored(NamedTuple):
    claim: Claim
    number: int
    """From 1, and no other claim of the node has it. specs.py says what it is for."""


class Store:
    """One file for each claim: `{"number": N, "claim": PART OF THE OBJECT}`."""

    def __init__(self, folder: Path, node: str) -> None:
        self._folder = folder
        self.by_uid: dict[str, Stored] = {}
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise VgpuError(f"cannot make {folder}: {error.strerror}", "run as root") from error
        for path in sorted(folder.glob("*.json")):
            try:
                content = json.loads(path.read_bytes())
                self.by_uid[path.stem] = Stored(read_claim(content["claim"], node), int(content["number"]))
            except (ValueError, LookupError, TypeError, AttributeError, VgpuError):
                _log.warning("%s is damaged, so its claim will be read from the API server", path)

    def put(self, claim: Claim) -> Stored:
        before = self.by_uid.get(claim.uid)
        taken = {stored.number for stored in self.by_uid.values()}
        stored = Stored(claim, before.number if before else min({*range(1, len(taken) + 2)} - taken))
        if stored != before:
            content = json.dumps({"number": stored.number, "claim": claim.document}).encode()
            with files.closing(files.open_folder(self._folder)) as folder:
                files.replace_file(f"{claim.uid}.json", folder, content, durable=True)
            self.by_uid = self.by_uid | {claim.uid: stored}
        return stored

    def remove(self, uid: str) -> None:
        (self._folder / f"{uid}.json").unlink(missing_ok=True)
        self.by_uid = {other: stored for other, stored in self.by_uid.items() if other != uid}
