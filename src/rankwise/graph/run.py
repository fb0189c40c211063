"""One run of a plan. It owns its values and queues, and its caller works too, so a busy pool cannot stall it."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch

from rankwise.graph.inheritance import Inheritance, use_threads
from rankwise.graph.plan import GraphPlan


class GraphRun:
    def __init__(
        self, plan: GraphPlan, inputs: Sequence[Any], pool: ThreadPoolExecutor, workers: int, inheritance: Inheritance
    ) -> None:
        self._plan, self._pool, self._inheritance = plan, pool, inheritance
        self._values = [*inputs, *plan.constants[len(inputs) :]]
        self._all_threads = torch.get_num_threads()
        self._threads = max(self._all_threads // min(workers, plan.branches), 1)
        self._changed = threading.Condition(threading.Lock())  # guards the rest
        self._waiting, self._readers, self._left = list(plan.waiting), dict(plan.readers), len(plan.tasks)
        self._ready: deque[int] = deque()  # for any thread
        self._reserved: list[int] = []  # for the caller, which has all the intra-op threads
        self._unasked, self._helping = workers - 1, 0
        self._error: BaseException | None = None

    def result(self) -> Any:
        own: list[int] = []
        try:
            with self._changed:
                self._share([task for task, count in enumerate(self._waiting) if not count], own)
            while own or self._wait_for_work(own):
                self._work(own)
        except BaseException as error:
            self._error = self._error or error
        finally:
            use_threads(self._all_threads)
            with self._changed:
                self._changed.wait_for(lambda: not self._helping)
                self._ready.clear()
            self._inheritance.close()
        # A helper that was asked for may still be in the pool's queue, and must keep nothing alive.
        values, self._values, failure, self._error, self._left = self._values, [], self._error, None, 0
        if failure:
            try:
                raise failure
            finally:
                del failure, values
        return self._plan.output(values)

    def _wait_for_work(self, own: list[int]) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._reserved or self._error or not self._left)
            if self._error or not self._left:
                return False
            own.append(self._reserved.pop() if self._reserved else self._ready.popleft())
        return True

    def _help(self) -> None:
        while True:
            with self._changed:
                if self._error or not self._ready:
                    self._unasked += 1
                    return
                own, self._helping = [self._ready.popleft()], self._helping + 1
            try:
                with self._inheritance.taken_over():
                    self._work(own)
            except BaseException as error:
                self._error = self._error or error
            finally:
                with self._changed:
                    self._helping -= 1
                    self._changed.notify()

    def _work(self, own: list[int]) -> None:
        values = self._values
        while own:
            task = self._plan.tasks[own.pop()]
            use_threads(self._all_threads if task.alone else self._threads)
            for function, arguments, keywords, slot, last_uses, shared_uses, name in task.steps:
                if self._error:
                    own.clear()
                    return
                try:
                    values[slot] = function(*arguments(values), **keywords(values))
                except Exception as error:
                    error.add_note(f"It was raised by {name}.")
                    raise
                for each in last_uses:
                    values[each] = None
                for each in shared_uses:
                    with self._changed:
                        self._readers[each] -= 1
                        if not self._readers[each]:
                            values[each] = None
            with self._changed:
                self._left -= 1
                for each in task.successors:
                    self._waiting[each] -= 1
                self._share([each for each in task.successors if not self._waiting[each]], own)

    def _share(self, ready: list[int], own: list[int]) -> None:
        """This thread keeps the cheap tasks and one heavy one, which it runs last."""
        tasks = self._plan.tasks
        for task in ready:
            if not tasks[task].heavy:
                own.append(task)
            elif tasks[task].alone:
                self._reserved.append(task)
            elif own and tasks[own[0]].heavy:
                self._ready.append(task)
                if self._unasked:
                    self._unasked -= 1
                    with suppress(RuntimeError):  # closed, or no thread can start: the others will do it
                        self._pool.submit(self._help)
            else:
                own.insert(0, task)
        if self._ready or self._reserved:
            self._changed.notify()
