"""The pack on real gloo meshes."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from rankwise import kernels
from rankwise.parallel import explain_redistributions, sharding_rules
from tests.ranks import run_ranks

aten = torch.ops.aten
# Of two partial values p and q, and a whole one r.
FREE = {
    "sum": (
        "p.clone(); p.deg2rad(); torch.where(r > 0, p, q); p.masked_fill(r > 0, 0); p.lerp(q, 0.3); p.addcmul(q, r); "
        "p.tril(); aten.threshold_backward(p, r, 0); aten.gelu_backward(p, r); aten.silu_backward(p, r); "
        "aten.tanh_backward(p, r); aten.sigmoid_backward(p, r); aten.native_dropout_backward(p, r > 0, 2.0)"
    ),
    "avg": "p + 1; 1 - p; p.deg2rad(); p.clone()",
    "max": (
        "p + 1; 1 - p; p * 2; p / 2; p.clone(); p.clamp(-1, 1); p.clamp_min(0); F.hardtanh(p); F.leaky_relu(p); "
        "F.softplus(p); F.elu(p); F.hardsigmoid(p); F.logsigmoid(p); p ** 3; r - p; p * -2; "
        "torch._foreach_mul([p], -2)[0]; torch._foreach_mul([p], 2)[0]; p.clone().mul_(3); "
        "r.add(p, alpha=-1); "
        "r.add(p, alpha=2)"
    ),
    "min": "p * -0.5; p * 3.0; p / 2; p / -2; p.clone().div_(2)",
    "norm": "p * 2; p ** 2; p.double(); p.float(); torch.stack([p, q])",
}
WRONG_IN_PYTORCH = {
    "sum": "torch.div(2.0, p); p.clone().fill_(1.0)",
    "max": "F.threshold(p, 0, 5); (p * 1e308).nan_to_num(posinf=0)",
    "min": "F.threshold(p, 0, 5); torch.special.modified_bessel_k0(p)",
    "norm": "p.sum(); p.sum(0); p.nansum(); torch.cat([p, r]); torch.stack([r, p])",
}
COSTLY = {
    "sum": "p + 0; p + 1; p / 2; p * q; p.relu(); "
    "p.masked_fill(r > 0, 2); p / 0; p + r; (p > 0) + p.long(); p.lerp(r, 0.3); "
    "torch._foreach_pow([p.abs()], [q])[0]; torch._foreach_pow([r.abs()], [r])[0]",
    "max": "p * r; p * 0; p ** 2; p + q; F.leaky_relu(p, -1); p * math.inf; p.maximum(q); p.bool(); p.long()",
    "norm": "p * -2; p + q; p + 1; p.sum(); p.sum(0); torch.cat([p, r])",
}


def operands(mesh, kind, second=None):
    """`second` is a sharding for the mesh's second dimension. Without it they are partial over the whole mesh."""
    torch.manual_seed(0)
    found, rest = {}, [Replicate()] * (second is not None)
    for name in "pq":
        parts = torch.randn(*mesh.shape[: mesh.ndim - len(rest)], 5, 4, dtype=torch.float64)
        if kind == "norm":
            own = torch.linalg.vector_norm(distribute_tensor(parts, mesh, [Shard(0), *rest]), dim=0)
        else:
            place = mesh.get_coordinate()[: mesh.ndim - len(rest)]
            own = DTensor.from_local(parts[tuple(place)], mesh, [Partial(kind)] * len(place) + rest)
        found[name] = own.redistribute(mesh, [own.placements[0], second]) if second else own
    whole = [Replicate(), second or Replicate()][: mesh.ndim]
    return found | {"r": distribute_tensor(torch.randn(5, 4, dtype=torch.float64), mesh, whole)}


def outcomes(mesh, table, second=None):
    """For each expression: whether it is right, and its number of collectives."""
    found = {}
    for kind, expressions in table.items():
        for expression in expressions.split("; "):
            given = operands(mesh, kind, second)
            expected = eval(expression, globals(), {name: each.full_tensor().clone() for name, each in given.items()})
            try:
                with CommDebugMode() as seen:
                    result = eval(expression, globals(), given)
                right = torch.allclose(result.full_tensor(), expected, equal_nan=True)
                found[kind, expression] = (right, seen.get_total_counts())
            except NotImplementedError:
                assert torch.__version__ < "2.12", expression  # it has fewer rules, and says so
            except RuntimeError as error:
                assert "in-place" in str(error), (expression, error)
                found[kind, expression] = ("refused", 0)
    return found


def scalars(mesh):
    x = distribute_tensor(torch.arange(10.0), mesh, [Shard(0)])
    return [x.sum().item(), x.max().item(), round(x.norm().item(), 2)]


def on_a_line(_):
    mesh = init_device_mesh("cpu", (2,))
    stock = [outcomes(mesh, each) for each in (FREE, WRONG_IN_PYTORCH)], scalars(mesh)
    with sharding_rules():
        with sharding_rules():
            pass
        ours = [outcomes(mesh, each) for each in (FREE, WRONG_IN_PYTORCH, COSTLY)], scalars(mesh)
    assert ([outcomes(mesh, each) for each in (FREE, WRONG_IN_PYTORCH)], scalars(mesh)) == stock
    return stock, ours


def test_wrong_results_are_mended_needless_collectives_go_and_pytorch_comes_back():
    ((free_before, wrong_before), scalars_before), ((free, mended, costly), found) = run_ranks(on_a_line, 2)[0]
    assert sum(count > 0 for _, count in free_before.values()) >= 35
    assert {case: own for case, own in free.items() if own != (True, 0)} == {}
    assert sum(right is False for right, _ in wrong_before.values()) >= 3
    assert {case for case, (right, _) in (mended | costly).items() if right is not True} == set()
    assert (scalars_before != found, found) == (True, [45, 9, 16.88])


def on_a_square(_):
    mesh = init_device_mesh("cpu", (2, 2))
    sharding_rules()
    whole = {kind: own for kind, own in FREE.items() if kind != "norm"}
    return outcomes(mesh, FREE, Shard(0)), outcomes(mesh, whole), outcomes(mesh, COSTLY, Shard(1))


def test_rules_expand_to_two_mesh_dimensions():
    sharded, twice, costly = run_ranks(on_a_square, 4)[0]
    assert {case for case, own in sharded.items() if own != (True, 0)} == {("sum", "p.tril()")}
    assert ({*twice.values()}, {right for right, _ in (sharded | costly).values()}) == ({(True, 0)}, {True})


VIEWS = (
    "p[:2]; p[1]; p[:, ::2]; p[...]; p.t(); p.detach(); p.split(2)[1]; p.split([1, 4])[1]; p.narrow(0, 1, 2); "
    "p.unbind()[1]; p.transpose(0, 1); p.unsqueeze(0); p.view(-1); p.diagonal(); p.diagonal(1)"
)


def writes_through_views(_, shape, second, views):
    mesh = init_device_mesh("cpu", shape)
    sharding_rules()
    for kind in ("sum", "avg", "max", "min", "product", "norm"):
        for view in views.split("; "):
            spread = operands(mesh, kind, second)["p"]
            dense = spread.full_tensor().clone()
            for tensor in (spread, dense):
                eval(view, {"p": tensor}).add_(5)
            assert torch.allclose(spread.full_tensor(), dense), (kind, view)


def test_a_write_to_a_view_of_a_partial_value_reaches_its_base():
    run_ranks(writes_through_views, 2, (2,), None, VIEWS)
    run_ranks(writes_through_views, 4, (2, 2), Shard(1), "p[:2]; p[1]; p.t(); p.detach(); p.split(2)[1]")


def forward_and_backward(_):
    mesh = init_device_mesh("cpu", (2,))
    sharding_rules()
    given = operands(mesh, "max")
    given["w"] = distribute_tensor(torch.randn(4, 6, dtype=torch.float64), mesh, [Shard(1)])

    def before_a_split_layer(r, w, **_):
        return F.silu(F.gelu(r.relu())).tanh().sigmoid() @ w

    def monotone(p, **_):
        return F.logsigmoid((1 - p.clone().clamp(-1, 1)) * -2 * 3)

    def scaled(p, **_):
        return F.logsigmoid((1 - p.clone().clamp(-1, 1)) * 3 * -2) * 5

    counts = []
    for function, name in ((before_a_split_layer, "r"), (monotone, "p"), (scaled, "p")):
        for own in (function, torch.compile(function, backend="aot_eager", fullgraph=True)):
            dense = {key: each.full_tensor().detach().requires_grad_() for key, each in given.items()}
            function(**dense).square().sum().backward()
            spread = given | {name: given[name].detach().requires_grad_(function is not scaled)}
            for _ in range(2):  # the first compiles
                with torch.profiler.profile() as profiler:
                    result = own(**spread)
                    grads = torch.autograd.grad(result.square().sum(), spread[name]) if result.requires_grad else ()
            found = [each.full_tensor() for each in (result, *grads)]
            torch.testing.assert_close(found, [function(**dense), dense[name].grad][: len(found)])
            # The gradient of a maximum needs its value.
            counts += [sum(each.name.startswith("c10d::") for each in profiler.events())] * (function is not monotone)
    return counts


def test_gradients_eager_and_compiled():
    assert run_ranks(forward_and_backward, 2)[0] == [0] * 4


def reductions(_):
    sharding_rules()
    torch.manual_seed(0)
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    layouts = [(line, [Shard(0)]), (line, [Shard(1)]), (square, [Shard(0), Shard(0)]), (square, [Shard(1), Shard(0)])]
    for (mesh, placements), shape in zip(layouts * 2, [(5, 3)] * 4 + [(1001, 600)] * 4, strict=True):
        dense = torch.randn(shape) + 1e4
        x = distribute_tensor(dense, mesh, placements)
        for dim, keepdim in ((None, False), (0, False), (-1, True)):
            over = {"dim": dim, "keepdim": keepdim}
            calls = [partial(each, correction=0, **over) for each in (torch.var, torch.std)]
            calls += [partial(torch.linalg.vector_norm, ord=each, **over) for each in (2, 1, 0, math.inf, -math.inf)]
            for call in [*calls, lambda x, over=over: torch.std_mean(x, **over)[1]]:
                torch.testing.assert_close(call(x).full_tensor(), call(dense.double()).float(), rtol=3e-6, atol=0)
    assert distribute_tensor(torch.full((9,), 200.0).half(), line, [Shard(0)]).norm().full_tensor() == 600
    sides = distribute_tensor(torch.tensor([3.0, 4.0]), line, [Shard(0)])
    values = [sides.norm(), distribute_tensor(torch.tensor(-1.0), line), (2 * sides).norm()]
    with CommDebugMode() as seen:
        assert (torch.stack(values).full_tensor().tolist(), seen.get_total_counts()) == ([5, -1, 10], 1)
    for call in (lambda: x.var(2), lambda: x.norm(dim=(0, -2))):
        with pytest.raises(IndexError, match="dimensions from -2 to 1"):
            call()
    leaf = distribute_tensor(dense[:8, :3].double(), line, [Shard(0)]).requires_grad_()
    whole = leaf.full_tensor().detach().requires_grad_()
    for function in (
        torch.std,
        torch.norm,
        torch.compile(lambda x: x.var(0).sum() + x.norm(), backend="aot_eager", fullgraph=True),
    ):
        torch.testing.assert_close(
            torch.autograd.grad(function(leaf), leaf)[0].full_tensor(), torch.autograd.grad(function(whole), whole)[0]
        )
    with torch.profiler.profile(record_shapes=True) as profiler:
        x.std()
    return [
        math.prod(each.input_shapes[0]) for each in profiler.events() if each.name.endswith("all_gather_into_tensor")
    ]


def test_variances_and_norms_with_a_large_mean_and_uneven_or_empty_shards():
    assert run_ranks(reductions, 4)[0] == [3, 3]


def our_kernels(_):
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    x, vector, matrix, target = torch.randn(2, 5, 6), torch.randn(6), torch.randn(7, 6), torch.randint(7, (2, 5))
    target[0, :3] = -100
    rows, whole, offs = Shard(1), Replicate(), torch.tensor([3, 10])
    calls = [
        (kernels.rms_norm, {x: rows, vector: whole}),
        (kernels.layer_norm, {x: rows, vector: whole, vector + 1: whole}),
        (kernels.cross_entropy, {x @ matrix.T: rows, target: rows}),
        (lambda *own: kernels.cross_entropy(*own, reduction="none"), {x @ matrix.T: rows, target: rows}),
        (kernels.linear_cross_entropy, {x: rows, matrix: whole, target: rows}),
        (lambda *own: kernels.linear_cross_entropy(*own, reduction="none"), {x: rows, matrix: whole, target: rows}),
        (kernels.grouped_gemm, {x: whole, torch.randn(2, 6, 4): Shard(2), offs: whole}),
        (kernels.grouped_gemm, {x: Shard(2), torch.randn(2, 6, 4): Shard(1), offs: whole}),
        (kernels.rms_norm, {x: Shard(2), vector: Shard(0)}),
        (
            lambda x, t, w: kernels.cross_entropy(x, t, w.detach()) + 0 * w.sum(),
            {x @ matrix.T: rows, target: rows, torch.rand(7): whole},
        ),
    ]
    moved = []
    for function, placed in calls:
        dense = [each.clone().requires_grad_(each.is_floating_point()) for each in placed]
        spread = [
            distribute_tensor(each, mesh, [own]).requires_grad_(each.is_floating_point())
            for each, own in placed.items()
        ]
        with explain_redistributions() as report:
            (result := function(*spread)).sum().backward()
        (expected := function(*dense)).sum().backward()
        pairs = [(result, expected), *((a.grad, b.grad) for a, b in zip(spread, dense, strict=True) if b.requires_grad)]
        for found, true in pairs:
            torch.testing.assert_close(found.full_tensor(), true)
        moved.append(any(each.size_bytes > 8 for each in report))
    return moved


def test_our_kernels_under_sequence_and_tensor_parallelism():
    assert run_ranks(our_kernels, 2)[0] == [False] * 8 + [True] * 2


def explained(_):
    mesh = init_device_mesh("cpu", (2,))
    given = operands(mesh, "sum")
    r = given["r"].requires_grad_()
    with explain_redistributions() as report:
        given["p"].tril()
        given["p"].exp()
        y = r.tanh()
        y.backward(given["q"])
        given["p"].full_tensor()
    return list(report), str(report)


def test_hidden_redistributions_are_explained():
    found, text = run_ranks(explained, 2)[0]
    first = explained.__code__.co_firstlineno + 5
    assert [(each.op, each.source, each.backward, each.removed_by_pack) for each in found] == [
        ("aten.tril.default", f"{__file__}:{first}", False, True),
        ("aten.exp.default", f"{__file__}:{first + 1}", False, False),
        ("aten.tanh_backward.default", f"{__file__}:{first + 2}", True, True),
    ]
    assert {(each.before, each.after, each.collective, each.size_bytes) for each in found} == {
        (("P(sum)",), ("R",), "all_reduce", 160)
    }
    assert text.startswith("3 hidden redistributions, of 480 B. sharding_rules() removes 2.")
