"""What to record. `rankwise record` hands it to the job's processes in their environment."""

import json
import os
from dataclasses import asdict, dataclass

from rankwise.core.errors import RankwiseError

VARIABLE = "RANKWISE_RECORD"
DEFAULT_SKIP, DEFAULT_STEPS = 5, 8
# The profiler keeps every event in memory until its window ends.
MOST_STEPS = 10_000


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

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_environment(cls) -> "RecordingPlan":
        return cls(**json.loads(os.environ[VARIABLE]))


def check_steps(steps: int) -> None:
    if not 1 <= steps <= MOST_STEPS:
        raise RankwiseError(f"The steps to record must be from 1 to {MOST_STEPS:,}, not {steps}.")
