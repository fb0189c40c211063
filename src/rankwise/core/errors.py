"""The errors that rankwise raises on purpose."""


class RankwiseError(Exception):
    """A problem the user can fix. The message names the cause and the next step."""


class MixedJobsError(RankwiseError):
    """The input holds traces of several jobs. `jobs` lists the files of each, in the order that `job=` counts."""

    def __init__(self, message: str, jobs: tuple[tuple[str, ...], ...] = ()) -> None:
        super().__init__(message)
        self.jobs = jobs
