import pytest
import torch
import torch.nn.functional as F

from rankwise import kernels
from rankwise.kernels.cpu import launch
from tests import kernel_cases as cases

every_dtype = pytest.mark.parametrize("dtype", cases.TOLERANCE, ids=str)


@pytest.fixture(autouse=True)
def threads():
    before = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


@every_dtype
def test_norms(dtype):
    for shape in ((5,), (3, 16), (2, 3, 11, 37), (70, 1031), (0, 8), (2, 0, 8), (3, 0)):
        cases.norms(dtype, "cpu", shape)


@every_dtype
def test_losses(dtype):
    for shape in ((7,), (2, 35, 37), (9, 8200)):
        cases.losses(dtype, "cpu", shape)


@every_dtype
def test_groups(dtype):
    for sizes, depth, width in (([0, 35, 0, 1, 16, 3], 37, 70), ([0, 0, 0], 4, 4), ([0, 5], 3, 3), ([2, 0], 0, 3)):
        cases.groups(dtype, "cpu", sizes, depth, width)


@pytest.mark.parametrize(
    ("sizes", "depth", "width"),
    [
        ([13, 0, 30, 2], 256, 64),
        ([300, 7, 0], 33, 129),
        ([40, 41, 5], 515, 47),
        ([1, 0, 2, 0], 1, 32),
        ([0, 9], 64, 64),
    ],
)
def test_groups_that_end_anywhere_in_a_tile_or_a_panel(sizes, depth, width):
    cases.groups(torch.float32, "cpu", sizes, depth, width)


def test_a_group_sees_nothing_of_the_rows_and_the_matrices_beside_it():
    x, weights, grad = torch.randn(20, 35), torch.randn(3, 35, 70), torch.randn(20, 70)
    x[7:], weights[1:], grad[7:] = torch.nan, torch.inf, torch.nan
    inputs = (x.requires_grad_(), weights.requires_grad_())
    result = kernels.grouped_gemm(*inputs, torch.tensor([7, 7, 20]))
    for_x, for_weights = torch.autograd.grad(result, inputs, grad)
    torch.testing.assert_close(result[:7], x[:7] @ weights[0], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(for_x[:7], grad[:7] @ weights[0].T, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(for_weights[0], x[:7].T @ grad[:7], atol=1e-4, rtol=1e-4)
    assert not for_weights[1].any()


def test_layer_norm_is_accurate_where_a_rows_first_values_are_unlike_the_rest():
    x = torch.randn(3, 65536) * 1e-3
    x[0, :16] += 1e3
    x[1] = 0.1
    x[2, 16:] += 50
    cases.assert_near(kernels.layer_norm(x), F.layer_norm(x.double(), (65536,)), 1e-4)


def test_extreme_values():
    cases.masked_and_huge_logits("cpu")
    x = torch.randn(4, 1000) + 1e4
    cases.assert_near(kernels.layer_norm(x), F.layer_norm(x.double(), (1000,)), 1e-3)
    assert not kernels.layer_norm(torch.full((1, 100), 3e37)).any()
    assert kernels.rms_norm(torch.full((1, 9), 6e4, dtype=torch.float16)).eq(1).all()
    x[1, 999] = torch.nan
    for result in (kernels.rms_norm(x.bfloat16())[:, 0], kernels.cross_entropy(x, torch.arange(4), reduction="none")):
        assert result.isnan().tolist() == [False, True, False, False]


@pytest.mark.parametrize("rows", [0, 3])
def test_with_no_row_to_count_the_mean_is_nan_and_the_gradient_zero(rows):
    x, matrix, target = (
        torch.randn(rows, 4, requires_grad=True),
        torch.randn(4, 4, requires_grad=True),
        torch.full((rows,), -100),
    )
    for loss in (kernels.cross_entropy(x, target), kernels.linear_cross_entropy(x, matrix, target)):
        loss.backward()
        assert loss.isnan() and not x.grad.any()
    assert not matrix.grad.any() and kernels.cross_entropy(x, target, reduction="sum") == 0


def test_llamas_rounding_and_dtype_are_kept():
    x, weight = torch.randn(64, 100).bfloat16(), torch.randn(100)
    expected = F.rms_norm(x.float(), (100,), eps=1e-6).bfloat16() * weight
    found = kernels.rms_norm(x, weight, style="llama")
    assert found.dtype == torch.float32 and (found == expected).float().mean() > 0.999


def test_weight_gradients_are_accurate_in_bfloat16_and_the_same_on_any_threads(monkeypatch):
    x, grad = torch.randn(2, 4096, 256).bfloat16()
    parameters = [torch.ones(256, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
    found = []
    for count in (1, 2, 5, 3):
        if count == 3:
            monkeypatch.setattr(launch, "openmp", lambda _: None)
        torch.set_num_threads(count)
        found.append(torch.stack(torch.autograd.grad(kernels.layer_norm(x, *parameters), parameters, grad)))
    true = torch.stack([(F.layer_norm(x.double(), (256,)) * grad).sum(0), grad.double().sum(0)])
    cases.assert_near(found[0], true, 0.003)
    assert all(torch.equal(each, found[0]) for each in found)


def test_rows_that_lie_past_two_billion_elements():
    x = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided((3, 40), (2**30, 1)).copy_(torch.randn(3, 40))
    assert torch.equal(kernels.rms_norm(x), kernels.rms_norm(x.contiguous()))
    assert kernels.cross_entropy(x, torch.arange(3)) == kernels.cross_entropy(x.contiguous(), torch.arange(3))


def test_linear_cross_entropy_never_holds_all_the_logits():
    x, matrix = torch.randn(2048, 8, requires_grad=True), torch.randn(1000, 8, requires_grad=True)
    for reduction in ("mean", "none"):
        with torch.profiler.profile(profile_memory=True) as profiler:
            kernels.linear_cross_entropy(x, matrix, torch.arange(2048) % 1000, reduction=reduction).sum().backward()
        assert 0 < max(each.self_cpu_memory_usage for each in profiler.events()) <= 2048 * 1000 * 4 / 8
        assert "rankwise::linear_cross_entropy" in {each.name for each in profiler.events()}


def test_a_loss_scale_keeps_small_float16_gradients():
    x, matrix = (torch.randn(own).half() for own in ((4096, 8), (4000, 8)))
    target = torch.arange(4096) % 4000
    cases.assert_agrees(
        lambda x, w: 4096 * kernels.linear_cross_entropy(x, w, target, dtype=torch.float32),
        lambda x, w: 4096 * F.cross_entropy(x @ w.T, target),
        [x / 8, matrix],
    )


def test_autocast_gives_pytorchs_dtypes():
    x, matrix, target = torch.randn(8, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True), torch.arange(8)
    with torch.autocast("cpu"):
        pairs = [
            (kernels.layer_norm(x @ matrix, matrix[0]), F.layer_norm(x @ matrix, (16,), matrix[0])),
            (kernels.rms_norm(x), F.rms_norm(x, (16,))),
            (kernels.cross_entropy(x @ matrix, target), F.cross_entropy(x @ matrix, target)),
            (kernels.linear_cross_entropy(x, matrix, target), F.cross_entropy(F.linear(x, matrix), target)),
            (kernels.grouped_gemm(x, matrix[None], sizes=torch.tensor([8])), x @ matrix),
        ]
        for ours, theirs in pairs:
            torch.testing.assert_close(ours, theirs, rtol=0.01, atol=0.01)
            torch.testing.assert_close(
                *(torch.autograd.grad(each.square().sum(), x)[0] for each in (ours, theirs)), rtol=0.05, atol=2
            )


def operator_calls():
    def leaf(*shape):
        return torch.randn(shape, requires_grad=True)

    target = torch.tensor([[0, 4, -100], [2, 2, 1]])
    return {
        "rms_norm": [(leaf(2, 3, 7),), (leaf(7, 3).mT, leaf(7), 1e-5, "llama")],
        "layer_norm": [(leaf(2, 3, 7), leaf(7), leaf(7)), (leaf(0, 7), None, leaf(7))],
        "cross_entropy": [(leaf(2, 3, 5), target), (leaf(2, 3, 5), target, torch.rand(5), -100, "none", 0.1, 0.01)],
        "linear_cross_entropy": [
            (leaf(2, 3, 4), leaf(5, 4), target, None, None, -100, "none"),
            (leaf(2, 3, 4), leaf(5, 4), target, leaf(5), None, -100, "mean", 0.0, 0.0, [True] * 3),
        ],
        "grouped_gemm": [(leaf(6, 4), leaf(3, 5, 4).mT, torch.tensor([2, 2, 5]))],
    }


@pytest.mark.parametrize("name", operator_calls())
def test_opcheck(name):
    for arguments in operator_calls()[name]:
        torch.library.opcheck(getattr(torch.ops.rankwise, name).default, arguments)


def test_one_compiled_graph_serves_every_shape():
    def everything(x, weight, matrices, offs, target):
        y = kernels.grouped_gemm(kernels.layer_norm(kernels.rms_norm(x, weight), weight, weight), matrices, offs)
        return kernels.cross_entropy(y, target, z_loss=0.1) + kernels.linear_cross_entropy(y, matrices[0], target)

    compiled = torch.compile(everything, fullgraph=True, dynamic=True)
    for stance, rows, width in (("default", 9, 12), ("fail_on_recompile", 40, 21)):
        leaves = [torch.randn(own, requires_grad=True) for own in ((rows, width), (width,), (2, width, width))]
        inputs = (*leaves, torch.tensor([3, rows]), torch.arange(rows) % width)
        with torch.compiler.set_stance(stance):
            losses = [each(*inputs) for each in (compiled, everything)]
        torch.testing.assert_close(*((each, *torch.autograd.grad(each, leaves)) for each in losses))


def test_what_pytorchs_norms_take_besides():
    x = torch.randn(5, 4) / 1000
    torch.testing.assert_close(kernels.rms_norm(x, eps=None), F.rms_norm(x, (4,)))
    nested = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 2, 5]))
    torch.testing.assert_close(kernels.LayerNorm(4)(nested).values(), F.layer_norm(x, (4,)))


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


X, TARGET = torch.zeros(4, 3), torch.zeros(4, dtype=torch.long)
MISTAKES = {
    r"must have \(3,\)": lambda: kernels.rms_norm(X, torch.ones(4)),
    "tensor of floats": lambda: kernels.layer_norm(TARGET),
    "is on meta": lambda: kernels.layer_norm(X, torch.ones(3, device="meta")),
    "target 3 is not one of the 3": lambda: kernels.cross_entropy(X, TARGET + 3),
    "target -1 is not": lambda: kernels.linear_cross_entropy(X, X, TARGET - 1),
    "classes are the last": lambda: kernels.cross_entropy(X.T, TARGET),
    "takes class indices": lambda: kernels.cross_entropy(X, X),
    "must end in order": lambda: kernels.grouped_gemm(X, torch.zeros(2, 3, 3), torch.tensor([3, 9])),
    "transpose": lambda: kernels.grouped_gemm(X, torch.zeros(1, 5, 3), torch.tensor([4])),
    "target must be a tensor": lambda: kernels.cross_entropy(X, None),
    "float32 and torch.float64": lambda: kernels.linear_cross_entropy(X, X, TARGET, torch.ones(4).double()),
    "nested or sparse": lambda: kernels.rms_norm(X.to_sparse()),
    "no forward-mode": lambda: torch.func.jvp(kernels.rms_norm, (X,), (X + 1,)),
    "has been freed": lambda: kernels.rms_norm(X, freed(torch.ones(5)[2:])),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_mistakes(words):
    with pytest.raises(kernels.KernelError, match=words):
        MISTAKES[words]()


def test_a_second_derivative_is_refused_and_not_taken_for_zero():
    x, matrix = torch.randn(4, 3, requires_grad=True), torch.randn(3, 3)
    for loss in (kernels.rms_norm(x)[0, 0], kernels.linear_cross_entropy(x, matrix, TARGET)):
        with pytest.raises((RuntimeError, kernels.KernelError)):
            (torch.autograd.grad(loss, x, create_graph=True)[0].square().sum() + x.sum()).backward()
