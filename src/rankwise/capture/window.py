"""One run of PyTorch's profiler, and the notes that the packer adds to its trace."""

import gc
import json
import os
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from time import monotonic_ns
from typing import Any

import torch
import torch.distributed as dist

from rankwise.capture import internals, process
from rankwise.capture.calls import Call, comms_id
from rankwise.capture.census import Census
from rankwise.capture.notices import absent, optional
from rankwise.capture.passes import mark_passes
from rankwise.capture.pauses import name_pauses
from rankwise.capture.source_lines import allocation_lines
from rankwise.capture.tracker import COLLECTIVES, tracker
from rankwise.core.priority import give_way_to_the_job
from rankwise.records.plan import VARIABLE, RecordingPlan
from rankwise.records.run_folder import trace_path
from rankwise.records.trace_notes import CALL_MARKER, CLOCK_MARKER, NOTES_VERSION, CallNote, Notes, unpacked_paths

_PACKAGE_PARENT = str(Path(__file__).parents[2])
# The job's working directory is taken off the path. If the packer's libraries are missing, the raw trace is kept.
_PACKER = """
import os, sys
sys.path = [*filter(None, sys.path), sys.argv[1]]
target, raw, notes = sys.argv[2:]
try:
    from rankwise.capture.pack import main
except ImportError as error:
    os.replace(raw, target.removesuffix(".gz"))
    os.unlink(notes)
    sys.exit(f"rankwise: {target} is kept as PyTorch exported it, with no ids of collectives: {error}.")
main(target)
"""


class ProfilingWindow:
    def __init__(self, plan: RecordingPlan, steps: range) -> None:
        self.steps = steps
        self.recording = False
        self._plan = plan
        self._calls: list[Call] = []
        self._collections: list[tuple[int, int, int]] = []
        self._collection_start_ns = 0
        self._clock_ns: list[int] = []
        self._annotation: Any = None
        self._patches = internals.Patches()
        self._who = process.identity()
        self._facts = _facts()
        self._census: Census | None = None
        config, stacks = None, plan.stacks or plan.memory  # an allocation is known by its modules and its line
        with optional("the job's helper threads"):
            config = internals.profiler_config(plan.threads, stacks)
        self._profiler = torch.profiler.profile(
            record_shapes=plan.shapes,
            with_stack=stacks,
            profile_memory=plan.memory,
            experimental_config=config,
        )
        with torch.profiler.record_function("rankwise"):  # its first use imports, which would lengthen the first step
            pass
        # With these the profiler warms up a step ahead. `start` and `stop` are the documented way, and cannot.
        self._warms_up = all(hasattr(self._profiler, f"{phase}_trace") for phase in ("prepare", "start", "stop"))
        if self._warms_up:
            with warnings.catch_warnings():
                # torch 2.11 says this on the first cycle too, and a window has no other.
                warnings.filterwarnings("ignore", "Warning: Profiler clears events")
                self._profiler.prepare_trace()

    def open_step(self, number: int) -> None:
        if not self.recording:
            if self._plan.memory:
                with optional("the tensors from before the recording"):
                    self._census = Census(notes_frees=not torch.cuda.is_initialized())
            self._start()
            self.recording = True
            tracker.on_call = self._mark_call
            name_pauses(self._patches)
            mark_passes(self._patches)
            gc.callbacks.append(self._note_collection)
        self._annotation = torch.profiler.record_function(f"ProfilerStep#{number}")
        self._annotation.__enter__()
        with internals.marker(f"{CLOCK_MARKER}{len(self._clock_ns)}"):
            self._clock_ns.append(monotonic_ns())

    def close_step(self) -> None:
        if self._annotation is not None:
            self._annotation.__exit__(None, None, None)
            self._annotation = None

    def _mark_call(self, call: Call) -> None:
        """The packer takes the marker out again, and stamps the events around it."""
        self._calls.append(call)
        with internals.marker(f"{CALL_MARKER}{call.number}"):
            pass

    def _note_collection(self, phase: str, details: dict[str, int]) -> None:
        if phase == "start":
            self._collection_start_ns = monotonic_ns()
        elif self._collection_start_ns:
            self._collections.append((self._collection_start_ns, monotonic_ns(), details["generation"]))

    def detach(self) -> None:
        tracker.on_call = None
        if self._census:
            self._census.stop()
        self._patches.undo()
        with suppress(ValueError):
            gc.callbacks.remove(self._note_collection)

    def stop(self) -> None:
        self.detach()
        self.close_step()
        if not self.recording:  # a prepared profiler can only be stopped once it has started
            self._start()
        if self._warms_up:
            self._profiler.stop_trace()
        else:
            self._profiler.stop()

    def _start(self) -> None:
        if self._warms_up:
            self._profiler.start_trace()
        else:
            self._profiler.start()

    def save(self, unfinished_step: int | None, unprofiled_ns: list[int]) -> "tuple[Path, subprocess.Popen[bytes]]":
        """Exports the trace, and leaves the rest to a process of its own, which takes no lock of the job's."""
        if dist.is_initialized() and self._who.backend is None:
            self._who, self._facts = process.identity(), _facts()
        folder = Path(self._plan.folder)
        process.claim(folder, self._who, is_quiet=self._plan.watches)
        target = trace_path(folder, self.steps.start, self._who.rank)
        target.parent.mkdir(parents=True, exist_ok=True)
        raw, notes_path = unpacked_paths(target)
        groups = [
            {"name": each.name, "description": each.description, "ranks": each.ranks}
            for each in list(tracker.groups.values())
        ]
        facts = {"version": NOTES_VERSION, **self._who._asdict(), "launch": self._plan.launch, **self._facts}
        facts |= {"groups": groups, "unprofiled_step_us": [round(each / 1000, 1) for each in unprofiled_ns]}
        lines = None
        if self._plan.memory:
            with optional("the exact lines of allocations"):
                lines = allocation_lines(self._profiler)
        facts["absent"] = dict(absent)
        calls = [_note(call) for call in self._calls if call.seq]
        tensors = self._census.tensors if self._census else None
        notes = Notes(facts, calls, self._collections, self._clock_ns, unfinished_step, tensors, lines)
        try:
            notes_path.write_text(json.dumps(notes._asdict()))
            self._profiler.export_chrome_trace(str(raw))
            if not raw.exists():
                raise OSError(None, "PyTorch's profiler wrote no file")
        except BaseException:
            for path in (notes_path, raw, raw.with_name(raw.name + ".tmp")):
                path.unlink(missing_ok=True)
            raise
        environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
        if self._plan.python not in ("", sys.executable):
            environment = {name: value for name, value in environment.items() if not name.startswith("PYTHON")}
        command = [
            self._plan.python or sys.executable,
            "-c",
            _PACKER,
            _PACKAGE_PARENT,
            *map(str, (target, raw, notes_path)),
        ]
        try:
            # In its own session, it finishes the trace even if the job's launcher kills the rank.
            packer = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
        except OSError:
            raw.rename(target.with_suffix(""))
            notes_path.unlink()
            raise
        give_way_to_the_job(packer.pid)
        return target, packer


def _facts() -> dict[str, Any]:
    meshes = []
    with optional(COLLECTIVES):
        for group in internals.all_groups():
            tracker.group_of(group)
    with optional("the names of device meshes"):
        meshes = process.meshes()
    return {"versions": process.versions(), "settings": process.settings(), "meshes": meshes}


def _note(call: Call) -> CallNote:
    form = call.form
    peer = form.peer if form.is_message else None
    on_host = form.device is None
    return CallNote(
        call.number,
        comms_id(form, call.seq),
        form.kind,
        form.group.name,
        form.size_bytes,
        peer,
        call.start_ns if on_host else 0,
        call.end_ns if on_host else 0,
        call.thread,
        form.transfers,
        form.dtype,
        form.reduction,
    )
