"""Tests an operator's rules against dense results, with no process group."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Placement, Replicate, Shard

from rankwise.core.text import count
from rankwise.parallel import internals
from rankwise.parallel.errors import ParallelError
from rankwise.parallel.internals import AnyShard, Op, OpSchema, TensorMeta, name_of, pytree, schema_of
from rankwise.parallel.rules.algebra import Category, Declaration
from rankwise.parallel.rules.derive import OpRules, is_composite, overloads_of, placement_of, rules_for
from rankwise.parallel.rules.samples import Arguments, samples
from rankwise.parallel.rules.simulation import RANKS, fitted, join, split

_PARTIALS = [placement_of(each) for each in ("sum", "avg", "max", "min", 2)]
_REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)


@dataclass(frozen=True)
class WrongRule:
    call: str  # with each tensor's placement
    output: str  # the placement that the rule gave
    got: float
    expected: float

    def __str__(self) -> str:
        return f"{self.call} -> {self.output} gives {self.got:.4g} for {self.expected:.4g}"


@dataclass(frozen=True)
class RuleCheck:
    op: str
    cases: int
    wrong: tuple[WrongRule, ...]
    suggested: Category | None  # the one that holds and gives the most rules

    @property
    def ok(self) -> bool:
        return self.cases > 0 and not self.wrong

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        found = (
            f"{len(self.wrong):,} of {count(self.cases, 'case')} are wrong"
            if self.wrong
            else f"all {self.cases:,} cases are right"
        )
        found = found if self.cases else "no rule is in force"
        fits = f"The category that fits is {self.suggested}." if self.suggested else "No category fits."
        return "\n".join([f"{self.op}: {found}. {fits}", *(f"  {each}" for each in self.wrong[:5])])


class _Case:
    """One call, to be tried under several placements."""

    def __init__(self, op: Op, arguments: Arguments, seed: int) -> None:
        self.op, self._random = op, torch.Generator().manual_seed(seed)
        self._leaves, self._layout = pytree.tree_flatten(arguments)
        self.tensors = [each for each in self._leaves if isinstance(each, Tensor)]

    def with_tensors(self, values: Sequence[Any]) -> Arguments:
        given = iter(values)
        return pytree.tree_unflatten(
            [next(given) if isinstance(each, Tensor) else each for each in self._leaves], self._layout
        )

    def run(self, tensors: Sequence[Tensor], op: Any = None) -> list[Tensor]:
        args, kwargs = self.with_tensors([each.clone() for each in tensors])
        result = (op or self.op)(*args, **kwargs)
        return [each for each in pytree.tree_leaves(args[0] if result is None else result) if isinstance(each, Tensor)]

    def fault(
        self, inputs: Sequence[Placement], outputs: Sequence[Placement], local_op: Any = None
    ) -> WrongRule | None:
        dense = [fitted(each, own, self._random) for each, own in zip(self.tensors, inputs, strict=True)]
        by_rank = zip(*(split(each, own, self._random) for each, own in zip(dense, inputs, strict=True)), strict=True)
        expected = self.run(dense)[: 1 if name_of(self.op) == "log_sigmoid_forward" else None]  # its buffer is not read
        got, true = float("nan"), 0.0
        with suppress(*_REFUSALS):  # a rule under which the ranks cannot even run is wrong too
            results = zip(*(self.run(each, local_op) for each in by_rank), strict=True)
            for whole, parts, placement in zip(expected, results, outputs, strict=False):
                for joined in join(list(parts), placement):
                    off = ~torch.isclose(joined.double().reshape(whole.shape), whole.double(), 1e-5, 1e-7, True)
                    for each in dense:
                        off &= ~(whole.isnan() & _spread(each.isinf(), whole))  # such as infinity times 0
                    if off.any():
                        got, true = float(joined[off][0]), float(whole[off][0])
                        raise AssertionError
            return None
        args, kwargs = self.with_tensors([str(each) for each in inputs])
        words = [*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())]
        return WrongRule(f"{self.op}({', '.join(words)})".replace("'", ""), ", ".join(map(str, outputs)), got, true)

    def placements(self) -> Iterator[tuple[Placement, ...]]:
        whole, floats = Replicate(), [each.is_floating_point() for each in self.tensors]
        for partial in _PARTIALS:
            yield from itertools.product(*((whole, partial)[: 1 + own] for own in floats))
        for pair in itertools.permutations(_PARTIALS[2:4]), itertools.permutations(_PARTIALS[:2]):
            yield from (tuple(each[at % 2] if own else whole for at, own in enumerate(floats)) for each in pair)
        for dim, other in itertools.product((0, -1), (None, _PARTIALS[0])):
            shards = [Shard(dim % each.dim()) if each.dim() else whole for each in self.tensors]
            yield (
                shards[0],
                *(other if other and own else each for each, own in zip(shards[1:], floats[1:], strict=True)),
            )


@contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs a traceback for each call that it cannot trace, and then raises as well."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was


def _decisions(case: _Case) -> Iterator[tuple[tuple[Placement, ...], tuple[Placement, ...], Any]]:
    """By the rules in force: the inputs' placements after redistribution, the outputs', and the local operator."""
    mesh = internals.imaginary_mesh(RANKS)
    for placements in dict.fromkeys(case.placements()):
        specs = [internals.spec_of(mesh, [own], each) for each, own in zip(case.tensors, placements, strict=True)]
        schema = OpSchema(case.op, *case.with_tensors(specs), internals.key_of(case.op, True))
        try:
            with _quiet():
                decision = internals.decide(schema)
        except _REFUSALS:  # as an in-place operator does that would have to change its placement
            continue
        wanted = decision.redistribute_schema if decision.needs_redistribute else schema
        if hasattr(wanted.op, "needs_whole_operand"):  # no rule fits, so it reduces the value first
            continue
        inputs = tuple(each.placements[0] for each in internals.specs_in(wanted))
        given = decision.output_spec if isinstance(decision.output_spec, Sequence) else [decision.output_spec]
        yield inputs, tuple(each.placements[0] for each in given if each) or inputs[:1], wanted.op


def _suggestion(cases: list[_Case]) -> Category | None:
    gains = {}
    for category in Category:
        entry, gain = OpRules([Declaration(category)]), 0
        with suppress(*_REFUSALS):
            for case in cases:
                metas = case.with_tensors([TensorMeta(each.shape, each.stride(), each.dtype) for each in case.tensors])
                for rule in rules_for(entry, case.op, *metas, _PARTIALS):
                    own = [Shard(each.dim) if isinstance(each, AnyShard) else each for each in rule]
                    if case.fault(own[-len(case.tensors) :], own[: -len(case.tensors)]):
                        raise AssertionError
                    gain += 1
            gains[category] = gain
    plain = sorted(gains, key=lambda each: each not in (Category.POINTWISE, Category.ROWWISE))  # they win a tie
    return max(plain, key=gains.__getitem__, default=None)


def check_rules(op: Any, *examples: tuple[Any, ...], trials: int = 8, seed: int = 0, suggest: bool = True) -> RuleCheck:
    """Test the rules that are in force for `op`: PyTorch's, or the pack's within `sharding_rules()`.

    Arguments are made from its schema. If that is not enough, give `examples`, each a tuple of arguments.
    """
    ops = [each for each in overloads_of(op) if not is_composite(each)]
    if not all(isinstance(each, tuple) for each in examples):
        raise ParallelError("Each example is a tuple of arguments, as in check_rules(op, (x,), (x, 2.0)).")
    cases: list[_Case] = []
    with torch.no_grad():
        for own in ops:
            widened: list[Arguments] = [(pytree.tree_map_only(Tensor, _widened, each), {}) for each in examples]
            for arguments in widened or samples(own, trials, seed):
                with suppress(*_REFUSALS):
                    if (case := _Case(own, arguments, seed + len(cases))).run(case.tensors):
                        cases.append(case)
        if not cases:
            raise ParallelError(
                f"Cannot call {getattr(op, '__name__', op)} as an operator of its own. Give arguments, as in "
                "check_rules(op, (x, 2.0)), or check the operators that it is made of."
            )
        tried = [(case, *each) for case in cases for each in dict.fromkeys(_decisions(case))]
        wrong = tuple(filter(None, (case.fault(*rest) for case, *rest in tried)))
        plain = [case for case in cases if not schema_of(case.op).is_mutable] or cases
        plain = [case for case in plain if all(each.isfinite().all() for each in case.run(case.tensors))] or plain
        suggested = _suggestion([case for case in plain if case.op is plain[0].op]) if suggest else None
    return RuleCheck(str(ops[0] if len(ops) == 1 else ops[0].overloadpacket), len(tried), wrong, suggested)


def _spread(mask: Tensor, like: Tensor) -> Tensor:
    with suppress(RuntimeError):
        return mask.expand_as(like)
    return mask.any()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double() if tensor.is_floating_point() else tensor.cpu()
