"""Carries a split from the ranks of `ddp_spawn` or `ddp_notebook` back to the process that started them.

Those ranks set the data up, and then end. Without this, the next stage would split whatever data it finds anew.
"""

import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch


class Handback:
    """A temporary file that all copies of one DataModule know. It goes when the original does."""

    def __init__(self) -> None:
        self.file = Path(tempfile.gettempdir(), f"datamodules-{uuid.uuid4().hex}.pt")
        weakref.finalize(self, _remove, self.file, os.getpid())

    def write(self, state: dict[str, Any]) -> None:
        draft = self.file.with_suffix(".draft")
        torch.save(state, draft)
        draft.replace(self.file)

    def version(self) -> int | None:
        """A number that changes with each write, or None before the first."""
        return self.file.stat().st_mtime_ns if self.file.exists() else None

    def read(self) -> dict[str, Any]:
        return torch.load(self.file, weights_only=True)


def _remove(file: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked rank inherits the finalizer
        file.unlink(missing_ok=True)
