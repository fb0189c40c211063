"""A job's checkpoints by step: keeps the last few, and resumes from the latest that verifies.

A job that saves a step below others has gone back, and those others are abandoned. They are marked so, and from then
on are never resumed from, and are the first to be removed.
"""

import re
import warnings
from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from numbers import Integral
from typing import Any

from rankwise.checkpoint import index
from rankwise.checkpoint.background import finish_saving
from rankwise.checkpoint.claims import claimed, remove_unclaimed
from rankwise.checkpoint.errors import CheckpointError, CorruptCheckpointError
from rankwise.checkpoint.folder import Folder, Location
from rankwise.checkpoint.loading import load
from rankwise.checkpoint.ranks import Ranks
from rankwise.checkpoint.saving import save_then
from rankwise.checkpoint.verifying import verify

_ABANDONED = "abandoned"


class Checkpoints:
    """In the folders `root/step-N`. With `keep=None`, none is removed. The keywords are those of `save`."""

    def __init__(
        self,
        root: Location,
        keep: int | None = 3,
        *,
        group: Any = None,
        alone: bool = False,
        from_first_rank: Iterable[str] = (),
    ) -> None:
        if keep is not None and not (isinstance(keep, Integral) and keep >= 1):
            raise CheckpointError(f"keep must be 1 or more, or None for all, not {keep!r}.")
        self._root, self._keep = Folder(root), keep
        self._who: dict[str, Any] = {"group": group, "alone": alone}
        self._from_first_rank = [from_first_rank] if isinstance(from_first_rank, str) else list(from_first_rank)

    def _folders(self) -> dict[int, Folder]:
        found = (re.fullmatch(r"step-(0|[1-9][0-9]{0,17})", name) for name in self._root.names())
        return dict(sorted((int(each[1]), self._root.inside(each[0])) for each in found if each))

    def steps(self) -> list[int]:
        """Those whose save finished and that are not abandoned, in order."""
        return self._saved_steps()[0]

    def _saved_steps(self) -> tuple[list[int], list[int]]:
        """Those that count, and those that are abandoned."""
        names = {step: folder.names() for step, folder in self._folders().items()}
        saved = [step for step in names if index.NAME in names[step]]
        abandoned = [step for step in saved if _ABANDONED in names[step]]
        return [step for step in saved if _ABANDONED not in names[step]], abandoned

    def save(self, state: Any, step: int, *, background: bool = False) -> Future[None] | None:
        if not (isinstance(step, Integral) and 0 <= step < 10**18):
            raise CheckpointError(f"The step must be a whole number from 0, not {step!r}.")
        folder, ranks = self._root.inside(f"step-{step:d}"), Ranks(**self._who)
        return save_then(state, folder, ranks, background, self._from_first_rank, partial(self._after_saving, step))

    def _after_saving(self, newest: int) -> None:
        folders = self._folders()
        # The highest is marked last, so that a kill here leaves the job where it was before this save.
        folders[newest].remove(_ABANDONED)
        for step in (step for step in self.steps() if step > newest):
            folders[step].touch(_ABANDONED)
        if self._keep is None:
            return
        current, abandoned = self._saved_steps()
        kept = [*abandoned, *current][-self._keep :]
        for step, folder in folders.items():
            if step not in kept and (step < newest or step in abandoned):
                _remove(folder)

    def _steps_to_resume_from(self) -> list[int]:
        current, abandoned = self._saved_steps()
        if abandoned and not current:
            raise CheckpointError(
                f"Every checkpoint in {self._root.name} was abandoned when its job went back. To resume from one, "
                f"remove the file {_ABANDONED} from its folder. To start afresh, move them away."
            )
        return current

    def load_latest(self, state: Any, *, partial: bool = False) -> int | None:
        """The step that was loaded, or None if none was ever saved. It raises if all are damaged."""
        ranks = Ranks(**self._who)
        steps = ranks.each(finish_saving, lambda _: [self._steps_to_resume_from()] * ranks.size)
        for step in reversed(steps):
            path = self._root.inside(f"step-{step}").url
            try:
                verify(path, **self._who)
            except CorruptCheckpointError as error:
                warnings.warn(f"Passing over step {step}. {error}", stacklevel=2)
                continue
            load(state, path, partial=partial, **self._who)
            return step
        if steps:
            raise CorruptCheckpointError(
                f"Every checkpoint in {self._root.name} is damaged. To start afresh, move them away."
            )
        return None


def _remove(folder: Folder) -> None:
    folder.remove(index.NAME)
    folder.remove(_ABANDONED)
    with claimed(folder) as claim:
        remove_unclaimed(folder, claim)
    folder.remove_if_empty()
