"""Splits the time of the training thread into phases, from one step's end to the next."""

from threading import get_ident
from time import monotonic

from rankwise.records.step_log import Mark, Phase

_NOWHERE = -1  # in the job's own code. That time goes to the phase which says what came next
_PHASES = len(Phase)
# As plain numbers, since these run on every step and an enum's members are slow to look up.
_BEFORE_FORWARD, _BEFORE_BACKWARD = int(Phase.BEFORE_FORWARD), int(Phase.BEFORE_BACKWARD)
_BEFORE_OPTIMIZER, _OPTIMIZER = int(Phase.BEFORE_OPTIMIZER), int(Phase.OPTIMIZER)
_BACKWARD, _GC, _EVALUATION = int(Phase.BACKWARD), int(Phase.GC), int(Phase.EVALUATION)


class PhaseClock:
    """Every method but `collected` belongs to the training thread, and takes constant time."""

    def __init__(self) -> None:
        self.thread = get_ident()
        self.phase = _NOWHERE
        self.active_at = self._since = monotonic()  # the first is when the job was last seen to get anywhere
        self.marks = 0
        self._times = [0.0] * (_PHASES + 1)  # the last is for `_NOWHERE`
        self._before_update = 0.0
        self._has_evaluated = self._evaluated_last_step = False

    @property
    def phase_name(self) -> str | None:
        phase = self.phase
        return None if phase == _NOWHERE else Phase(phase).name.lower()

    def switch(self, phase: int) -> int:
        """Returns the phase that it leaves."""
        now, previous = monotonic(), self.phase
        self._times[previous] += now - self._since
        self.phase = phase
        self.active_at = self._since = now
        return previous

    def begin_pass(self, phase: int, is_training: bool) -> bool:
        """For the loader, a forward pass or a backward pass. If it returns true, call `end_pass` afterwards.

        One that runs inside another, or inside an evaluation, is part of that.
        """
        if self.thread != get_ident():
            return False
        if self.phase != _NOWHERE and not (is_training and self.phase == _EVALUATION):
            self.active_at = monotonic()
            return False
        self.switch(phase)
        # If an optimiser has begun, this is its closure, and the update is still to come.
        times = self._times
        times[_BEFORE_BACKWARD if phase == _BACKWARD else _BEFORE_FORWARD] += times[_NOWHERE] + self._before_update
        times[_NOWHERE] = self._before_update = 0.0
        return True

    def end_pass(self, _: object = None) -> None:
        self.switch(_NOWHERE)

    def begin_update(self) -> None:
        if self.phase in (_NOWHERE, _EVALUATION) and self.thread == get_ident():
            self.switch(_NOWHERE)
            self._before_update += self._times[_NOWHERE]
            self._times[_NOWHERE] = 0.0

    def end_update(self) -> None:
        if self.phase == _NOWHERE and self.thread == get_ident():
            self.switch(_NOWHERE)
            times = self._times
            times[_BEFORE_OPTIMIZER] += self._before_update
            times[_OPTIMIZER] += times[_NOWHERE]
            times[_NOWHERE] = self._before_update = 0.0

    def begin_evaluation(self) -> None:
        """It lasts until training goes on. A job that does this in every step is only freezing some of its layers."""
        if self.phase == _NOWHERE and self.thread == get_ident():
            self._has_evaluated = True
            if not self._evaluated_last_step:
                self.switch(_EVALUATION)

    def saw_no_grad(self) -> None:
        self.marks |= int(Mark.NO_GRAD)

    def collected(self, seconds: float) -> None:
        """A garbage collection on any thread stops this one too. Its time is taken out of the present phase."""
        self._times[_GC] += seconds
        self._since += seconds

    def end_step(self) -> tuple[list[float], int]:
        """The step's seconds in each phase, and its marks."""
        self.thread = get_ident()
        self.switch(_NOWHERE)
        times, marks = self._times, self.marks
        self._times, self.marks = [0.0] * (_PHASES + 1), 0
        times[_BEFORE_OPTIMIZER] += times.pop() + self._before_update
        self._before_update = 0.0
        self._evaluated_last_step, self._has_evaluated = self._has_evaluated, False
        return times, marks
