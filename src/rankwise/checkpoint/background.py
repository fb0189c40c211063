"""A save that goes on in a thread. If it fails, someone is told: its future's reader, the next call, or the exit."""

import os
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread

from rankwise.checkpoint.errors import CheckpointError
from rankwise.core.exits import at_exit


class _Saving(Future[None]):
    """It knows whether its outcome has been asked for."""

    def __init__(self, folder_name: str) -> None:
        super().__init__()
        self.folder_name, self.was_read = folder_name, False
        self.cancel_exit = at_exit(finish_saving)
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_read = True
        return error


_pending: list[_Saving] = []
os.register_at_fork(after_in_child=_pending.clear)


def start_saving(write: Callable[[], None], folder_name: str) -> Future[None]:
    saving = _Saving(folder_name)

    def run() -> None:
        try:
            write()
        except BaseException as error:
            saving.set_exception(error)
            # The next call may be hours away.
            warnings.warn(f"The background save to {folder_name} failed. {error}", stacklevel=1)
        else:
            saving.set_result(None)

    Thread(target=run, name="rankwise-checkpoint", daemon=False).start()
    _pending.append(saving)
    return saving


def finish_saving() -> None:
    """Waits for it, and raises its error, once, unless that has been read from the future."""
    while _pending:
        wait([saving := _pending[0]])
        if saving in _pending:
            _pending.remove(saving)
        saving.cancel_exit()
        if not saving.was_read and (error := saving.exception()):
            raise CheckpointError(f"The background save to {saving.folder_name} failed. {error}") from error
