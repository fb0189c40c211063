"""A host thread and its device's streams, as a graph of tasks whose times are then solved."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

COMPUTE_STREAM = 7
_LAUNCH_LATENCY_US, _KERNEL_GAP_US, _WAKE_US = 6, 1.2, 5
_QUEUE_DEPTH = 400
_STORE_US = 60


@dataclass(eq=False, slots=True)
class Task:
    what: str  # "host", "launch", "sync", "kernel", "comm", "meeting", "mark", or "gradient" with its bytes as name
    name: str
    duration: float
    step: int = 0
    after: list = field(default_factory=list)  # tasks and lags that must pass before it starts
    until: list = field(default_factory=list)  # and before its own duration begins to count
    stream: int | None = None
    launch: "Task | None" = None
    comm: dict | None = None
    start: float = 0.0
    end: float = 0.0


class Machine:
    def __init__(self, meetings):
        self.tasks = []
        self.step = 0
        self._meetings = meetings
        self._host = None
        self._tails = {}
        self._awaited = []
        self._launched = []
        self._graph = None

    def host(self, what, name, duration, until=()):
        after = [(self._host, 0)] if self._host else []
        self._host = Task(what, name, duration, self.step, after, list(until))
        self.tasks.append(self._host)
        return self._host

    def kernel(self, operator, name, duration, host_us):
        task = self._enqueue("kernel", operator, name, duration, host_us, COMPUTE_STREAM)
        task.after += [(other, 2) for other in self._awaited]
        self._awaited = []
        return task

    def collective(self, key, stream, transfer_us, exit_us, host_us, comm):
        """As in PyTorch, it waits for the compute stream. It ends one transfer after its last member has begun."""
        earlier = [self._tails.get(COMPUTE_STREAM), *self._awaited]
        task = self._enqueue("comm", "c10d", comm["kind"], exit_us, host_us, stream)
        task.comm = comm
        task.after += [(other, 2) for other in earlier if other]
        meeting = self._meetings.setdefault(key, Task("meeting", "", transfer_us))
        arrival = Task("mark", "", 0, after=task.after)
        meeting.after.append((arrival, 0))
        task.until.append((meeting, 0))
        return task

    def wait(self, task):
        """Makes the compute stream, and not the host, wait."""
        self._awaited.append(task)

    def sync(self, task=None):
        name = "cudaEventSynchronize" if task else "cudaStreamSynchronize"
        self.host("sync", name, _WAKE_US, [(task or self._tails[COMPUTE_STREAM], 0)])

    def barrier(self, key):
        """The host waits for the others in something that leaves no event, such as a store."""
        meeting = self._meetings.setdefault(key, Task("meeting", "", _STORE_US))
        meeting.after.append((self._host, 0))
        self.host("host", "", _WAKE_US, [(meeting, 0)])

    @contextmanager
    def graph(self, host_us):
        """All that is enqueued meanwhile has one launch."""
        self._graph = self.host("launch", "cudaGraphLaunch", host_us)
        yield
        self._graph = None

    def _enqueue(self, what, operator, name, duration, host_us, stream):
        full = [(self._launched[-_QUEUE_DEPTH], 0)] if len(self._launched) >= _QUEUE_DEPTH else []
        launch = self._graph or self.host("launch", operator, host_us, full)
        task = Task(what, name, duration, self.step, [(launch, _LAUNCH_LATENCY_US)], stream=stream, launch=launch)
        if stream in self._tails:
            task.after.append((self._tails[stream], _KERNEL_GAP_US))
        self._tails[stream] = task
        self._launched.append(task)
        self.tasks.append(task)
        return task


def solve(machines):
    graph, pending = {}, [task for machine in machines for task in machine.tasks]
    while pending:
        if (task := pending.pop()) not in graph:
            graph[task] = [other for other, _ in task.after + task.until]
            pending += graph[task]
    for task in TopologicalSorter(graph).static_order():
        task.start = max((other.end + lag for other, lag in task.after), default=0.0)
        task.end = max([task.start, *(other.end + lag for other, lag in task.until)]) + task.duration
