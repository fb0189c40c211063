"""Each kernel beside a plain float64 reference. `python -m tests.kernel_cases` runs them in Triton's interpreter."""

import itertools

import torch
import torch.nn.functional as F

from rankwise import kernels

# The error's norm as a share of the reference's. A single rounding gives a third of each.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def values(*shape, dtype, device, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def assert_near(found, true, tolerance):
    assert found.shape == true.shape
    assert (found.double() - true).norm() <= tolerance * true.norm(), (
        (found.double() - true).norm() / true.norm(),
        true.shape,
    )


def assert_agrees(ours, reference, inputs, slack=1):
    """The result and every gradient, with the inputs and the incoming gradient left as they were."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    wide = [each.detach().double().clone().requires_grad_() for each in inputs]
    found, true = ours(*inputs), reference(*wide)
    grad = values(*true.shape[::-1], dtype=found.dtype, device=found.device, seed=1).permute(
        *range(true.dim())[::-1] or [()]
    )
    kept = grad.clone()
    results = zip(torch.autograd.grad(found, inputs, grad), torch.autograd.grad(true, wide, grad.double()), strict=True)
    for one, other in ((found, true), *results):
        assert_near(one, other, slack * TOLERANCE[inputs[0].dtype])
    assert torch.equal(grad, kept) and all(torch.equal(a.double(), b) for a, b in zip(inputs, wide, strict=True))


def norms(dtype, device, shape):
    x, width = values(*shape[:-1], shape[-1] + 3, dtype=dtype, device=device)[..., 1:-2], shape[-1]
    weight, bias = values(width, 2, dtype=dtype, device=device).unbind(1)
    for style, offset in (("torch", 0), ("llama", 0), ("gemma", 1)):
        assert_agrees(
            lambda x, w, style=style: kernels.rms_norm(x, w, 0.01, style=style),
            lambda x, w, offset=offset: x * (x.square().mean(-1, keepdim=True) + 0.01).rsqrt() * (w + offset),
            [x, weight],
        )
    assert_agrees(
        kernels.rms_norm, lambda x: F.rms_norm(x, (width,), eps=1e-6), [x.mT.contiguous().mT if x.dim() > 1 else x]
    )
    assert_agrees(kernels.layer_norm, lambda x, w, b: F.layer_norm(x, (width,), w, b), [x + 3, weight, bias])
    assert_agrees(kernels.layer_norm, lambda x: F.layer_norm(x, (width,)), [x])


def plain_loss(logits, target, weight, reduction, label_smoothing, z_loss):
    flat, counted = logits.reshape(-1, logits.shape[-1]), target != 1
    options = {"ignore_index": 1, "reduction": reduction, "label_smoothing": label_smoothing}
    loss = F.cross_entropy(flat, target.flatten(), None if weight is None else weight.double(), **options)
    z = z_loss * logits.logsumexp(-1).square() * counted
    return (
        loss.view(z.shape) + z
        if reduction == "none"
        else loss + z.sum() / (counted.sum() if reduction == "mean" else 1)
    )


def losses(dtype, device, shape, every=True):
    classes = shape[-1]
    logits = 3 * values(*shape[:-1], classes + 1, dtype=dtype, device=device)[..., 1:]
    target = (torch.arange(logits[..., 0].numel(), device=device) * (classes - 1) % classes).view(shape[:-1])
    target.view(-1)[2::5] = 1
    x, matrix, bias = (values(*own, dtype=dtype, device=device) for own in ((*shape[:-1], 9), (classes, 9), (classes,)))
    class_weights = values(classes, dtype=torch.float32, device=device).abs() + 0.1
    combinations = list(itertools.product((None, class_weights), ("mean", "sum", "none"), (0, 0.2), (0, 0.01)))
    for weight, *rest in combinations if every else combinations[::7] + combinations[-1:]:
        options = dict(zip(("reduction", "label_smoothing", "z_loss"), rest, strict=True), weight=weight)
        assert_agrees(
            lambda x, own=options: kernels.cross_entropy(x, target, ignore_index=1, **own),
            lambda x, own=options: plain_loss(x, target, **own),
            [logits],
        )
        assert_agrees(
            lambda x, w, b, own=options: kernels.linear_cross_entropy(x, w, target, b, ignore_index=1, **own),
            lambda x, w, b, own=options: plain_loss(F.linear(x, w, b), target, **own),
            [x, matrix / 3, bias],
            slack=2,
        )


def masked_and_huge_logits(device):
    logits = values(3, 5000, dtype=torch.float32, device=device) + 1e4
    logits[:, :4500] = -torch.inf
    target = torch.tensor([4500, 4999, -100], device=device)
    assert_agrees(lambda x: kernels.cross_entropy(x, target), lambda x: F.cross_entropy(x, target), [logits])


def groups(dtype, device, sizes, depth, width):
    """The last size is of the rows that are in no group."""
    x, offs = (
        values(sum(sizes), depth + 1, dtype=dtype, device=device)[:, 1:],
        torch.tensor(sizes[:-1], device=device).cumsum(0),
    )

    def reference(x, weights):
        return torch.cat([rows @ own for rows, own in zip(x.split(sizes), [*weights, 0 * weights[0]], strict=True)])

    weights = values(len(offs), depth, width, dtype=dtype, device=device)
    for own in (weights, weights.mT.contiguous().mT):
        assert_agrees(lambda x, w: kernels.grouped_gemm(x, w, offs.int()), reference, [x, own])


def triton_cases(device, dtypes):
    for dtype in dtypes:
        for shape in ((2, 15, 37), (7, 300), (4, 1030), (4, 4200)):
            norms(dtype, device, shape)
        losses(dtype, device, (2, 10, 37), every=False)
        groups(dtype, device, [0, 35, 0, 1, 16, 3], 37, 70)
    losses(torch.float32, device, (3, 4200), every=False)
    groups(torch.float32, device, [0] * 127 + [1, 0, 17, 0], 3, 2)
    masked_and_huge_logits(device)
    assert kernels.cross_entropy(torch.zeros(1, 3, device=device), torch.tensor([-100], device=device)).isnan()


def autotuning_keeps_nothing(device):
    import gc
    import weakref

    from rankwise.kernels.grouped import gpu

    tuners, references = (gpu._product, gpu._outer_sums), []
    for call in range(1001):
        x, weights = (torch.ones(own, device=device, requires_grad=True) for own in ((8 + call % 8, 2), (1, 2, 2)))
        result = kernels.grouped_gemm(x, weights, torch.tensor([call % 9], device=device))
        if call % 50 == 0:
            result.sum().backward()
        references += [weakref.ref(each.untyped_storage()) for each in (x, weights, result)]
        if not call:
            entries = [len(each.cache) for each in tuners]
    del x, weights, result
    gc.collect()
    assert [len(each.cache) for each in tuners] == entries and all(entries)
    assert not any(each() for each in references)
    assert {type(part) for each in tuners for key in each.cache for part in key} == {int, str}


if __name__ == "__main__":
    # The interpreter's bfloat16 is wrong.
    triton_cases("cpu", (torch.float32, torch.float16))
    autotuning_keeps_nothing("cpu")
