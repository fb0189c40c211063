"""What to record. `rankwise record` hands it to the job's processes in their environment."""

import json
import os
import re
from dataclasses import asdict, dataclass, replace

from rankwise.core.errors import RankwiseError

VARIABLE = "RANKWISE_RECORD"
DEFAULT_SKIP, DEFAULT_STEPS = 5, 8
DEFAULT_PROFILE_BUDGET = 0.01
_WATCHED_SKIP = 10  # the steps before it show the job's usual pace
_LEAST_STALL_TIMEOUT_S = 3  # a rank gives its stack after two seconds
# The profiler keeps every event in memory until its window ends.
MOST_STEPS = 10_000
_STEP_FUNCTION = re.compile(r"[\w./-]+:\w+(\.\w+)*")


@dataclass(frozen=True)
class WindowRequest:
    """What `rankwise request` asks for, beyond what the job was started with."""

    steps: int | None = None
    shapes: bool = False
    stacks: bool = False
    memory: bool = False


@dataclass(frozen=True)
class RecordingPlan:
    folder: str
    skip: int = DEFAULT_SKIP
    steps: int = DEFAULT_STEPS
    every: int | None = None
    on_request: bool = False
    shapes: bool = False
    stacks: bool = False
    memory: bool = False
    threads: bool = False
    collectives_only: bool = False
    prometheus: str | None = None
    device_times: bool = False
    step_function: str | None = None  # as MODULE:NAME
    watches: bool = False  # it keeps a record of each step, and hooks collectives only within a window
    launch: str = ""  # tells this launch's ranks from those of others that share the folder
    python: str = ""  # an interpreter that has rankwise's dependencies, which the job's own may lack

    def __post_init__(self) -> None:
        for name in ("skip", "steps", "every"):
            if not isinstance(value := getattr(self, name), int) and (name != "every" or value is not None):
                raise RankwiseError(f"{name} is a whole number of steps, not {value!r}.")
        if self.skip < 0:
            raise RankwiseError(f"The steps to skip must be 0 or more, not {self.skip}.")
        check_steps(self.steps)
        if self.every is not None and self.every <= self.steps:
            raise RankwiseError(
                f"A window of {self.steps} steps cannot start every {self.every} steps. The profiler needs one more to "
                f"warm up, so repeat every {self.steps + 1} or more."
            )
        if self.every is not None and self.on_request:
            raise RankwiseError("Windows either repeat or start on request. Choose one.")
        if self.memory and self.threads:
            raise RankwiseError("PyTorch loses memory events when it profiles every thread. Choose memory or threads.")
        if self.step_function is not None and not _STEP_FUNCTION.fullmatch(self.step_function):
            raise RankwiseError(
                f"--step-function takes MODULE:NAME, such as train:train_step or my.trainer:Trainer.step, not "
                f"{self.step_function!r}."
            )

    def with_details_of(self, request: WindowRequest) -> "RecordingPlan":
        memory = self.memory or request.memory
        return replace(
            self,
            shapes=self.shapes or request.shapes,
            stacks=self.stacks or request.stacks,
            memory=memory,
            threads=self.threads and not memory,
        )

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_environment(cls) -> "RecordingPlan":
        return cls(**json.loads(os.environ[VARIABLE]))


@dataclass(frozen=True)
class WatchSettings:
    folder: str
    on_alert: str | None = None  # a shell command
    profile_budget: float = DEFAULT_PROFILE_BUDGET  # a share of the run
    stall_timeout_s: float | None = None
    prometheus: str | None = None
    is_of_a_launch: bool = True  # otherwise a user follows the job with it

    def __post_init__(self) -> None:
        if not (isinstance(self.profile_budget, int | float) and 0 <= self.profile_budget <= 1):
            raise RankwiseError(
                f"The budget for profiles is a share of the run, from 0 to 1 (100%), not {self.profile_budget!r}."
            )
        timeout = self.stall_timeout_s
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= _LEAST_STALL_TIMEOUT_S):
            raise RankwiseError(f"The stall timeout must be {_LEAST_STALL_TIMEOUT_S} s or more, not {timeout!r}.")
        if self.on_alert is not None and not isinstance(self.on_alert, str):
            raise RankwiseError("on_alert is a shell command, as a string. It gets each alert on standard input.")

    def plan(self) -> RecordingPlan:
        """The job takes its first profile by itself, so that it has one even with no watcher."""
        return RecordingPlan(self.folder, skip=_WATCHED_SKIP, on_request=not self.profile_budget, watches=True)

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> "WatchSettings":
        return cls(**json.loads(text))


def check_steps(steps: int) -> None:
    if not 1 <= steps <= MOST_STEPS:
        raise RankwiseError(f"The steps to record must be from 1 to {MOST_STEPS:,}, not {steps}.")
