"""`record` and `watch` put this folder on PYTHONPATH, so every Python process of the job runs this file first.

It waits for torch to be imported. It must parse on any Python 3, and cost a process that never imports torch nothing.
"""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120 (pathlib is slow to import)


def _import(name: str) -> ModuleType:
    if sys.version_info < (3, 10):  # noqa: UP036
        raise RuntimeError("it needs Python 3.10 or later")
    if "rankwise" not in sys.modules:
        # The job's environment may have another version of rankwise, or none.
        spec = importlib.machinery.PathFinder.find_spec("rankwise", [_HERE.rsplit(os.sep, 3)[0]])
        assert spec and spec.loader
        sys.modules["rankwise"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["rankwise"])
    return importlib.import_module(name)


def _start_heartbeat() -> None:
    try:
        plan = _import("rankwise.records.plan").RecordingPlan.from_environment()
        _import("rankwise.capture.heartbeat").start_early(plan.folder, plan.watches)
    except Exception:  # once torch is imported, the same is tried again and explained
        pass


def _activate() -> None:
    try:
        if not sys.modules["torch"].distributed.is_available():
            raise RuntimeError("its torch was built without torch.distributed")
        _import("rankwise.capture.injected").activate()
    except Exception as error:
        sys.stderr.write(f"rankwise: Cannot record process {os.getpid()}: {error}. The job goes on.\n")


class _AfterTorch:
    searching = False

    def find_spec(self, name: str, *_: object) -> "importlib.machinery.ModuleSpec | None":
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        loader, load = spec.loader, spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            load(module)
            sys.meta_path.remove(self)
            if "RANKWISE_RECORD" in os.environ:
                _activate()

        loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _run_the_hidden_one() -> None:
    """The environment may have a sitecustomize of its own, which this one hides."""
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    if "RANKWISE_RECORD" in os.environ:
        sys.meta_path.insert(0, _AfterTorch())
        if "TORCHELASTIC_RUN_ID" in os.environ:
            _start_heartbeat()
    _run_the_hidden_one()
