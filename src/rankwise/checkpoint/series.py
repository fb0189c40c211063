"""A job's checkpoints by step: keeps the last few, and resumes from the latest that verifies."""

import re
import warnings
from concurrent.futures import Future
from functools import partial
from numbers import Integral
from typing import Any

from rankwise.checkpoint import index
from rankwise.checkpoint.errors import CheckpointError, CorruptCheckpointError
from rankwise.checkpoint.folder import Folder, Location
from rankwise.checkpoint.loading import load
from rankwise.checkpoint.ranks import Ranks
from rankwise.checkpoint.saving import finish_saving, save_then
from rankwise.checkpoint.verifying import verify
from rankwise.checkpoint.writing import remove_data


class Checkpoints:
    """In the folders `root/step-N`. With `keep=None`, none is removed."""

    def __init__(self, root: Location, keep: int | None = 3, *, group: Any = None, alone: bool = False) -> None:
        if keep is not None and not (isinstance(keep, Integral) and keep >= 1):
            raise CheckpointError(f"keep must be 1 or more, or None for all, not {keep!r}.")
        self._root, self._keep = Folder(root), keep
        self._who: dict[str, Any] = {"group": group, "alone": alone}

    def _folders(self) -> dict[int, Folder]:
        found = (re.fullmatch(r"step-(0|[1-9][0-9]{0,17})", name) for name in self._root.names())
        return dict(sorted((int(each[1]), self._root.inside(each[0])) for each in found if each))

    def steps(self) -> list[int]:
        """Those whose save finished, in order."""
        return [step for step, folder in self._folders().items() if folder.size(index.NAME) is not None]

    def save(self, state: Any, step: int, *, background: bool = False) -> Future[None] | None:
        if not (isinstance(step, Integral) and 0 <= step < 10**18):
            raise CheckpointError(f"The step must be a whole number from 0, not {step!r}.")
        return save_then(
            state, self._root.inside(f"step-{step:d}"), Ranks(**self._who), background, partial(self._prune, step)
        )

    def _prune(self, newest: int) -> None:
        """Later steps stay, and do not count: a job that went back may have done so because they are damaged."""
        if self._keep is None:
            return
        kept = [step for step in self.steps() if step <= newest][-self._keep :]
        for step, folder in self._folders().items():
            if step < newest and step not in kept:
                folder.remove(index.NAME)
                remove_data(folder, set())
                folder.remove_if_empty()

    def load_latest(self, state: Any) -> int | None:
        """The step that was loaded, or None if none was ever saved. It raises if all are damaged."""
        finish_saving()
        ranks = Ranks(**self._who)
        steps = ranks.each(lambda: None, lambda _: [self.steps()] * ranks.size)
        for step in reversed(steps):
            path = self._root.inside(f"step-{step}").url
            try:
                verify(path, **self._who)
            except CorruptCheckpointError as error:
                warnings.warn(f"Passing over step {step}. {error}", stacklevel=2)
                continue
            load(state, path, **self._who)
            return step
        if steps:
            raise CorruptCheckpointError(
                f"Every checkpoint in {self._root.name} is damaged. To start afresh, move them away."
            )
        return None
