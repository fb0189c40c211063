"""Whether saved values survive being loaded into another dtype. Rounding is allowed; wrapping and overflow are not."""

import torch
from torch import Tensor

from rankwise.checkpoint.errors import CheckpointError


def check_kind(name: str, where: str, saved: torch.dtype, target: torch.dtype) -> None:
    if not torch.can_cast(saved, target):
        raise CheckpointError(
            f"{name} is {saved} in {where}, which {target} cannot hold. Load it into the saved dtype."
        )


def is_narrowing(saved: torch.dtype, target: torch.dtype) -> bool:
    """Whether some values would not survive, so that they must be looked at."""
    if saved in (target, torch.bool):
        return False
    if _is_whole(saved) and not _is_whole(target):
        return True
    (least, most), (lowest, highest) = _range(saved), _range(target)
    return least < lowest or most > highest


def check_values(name: str, where: str, values: Tensor, target: torch.dtype) -> None:
    if _is_whole(values.dtype):  # a count must stay exact
        converted = values.to(target.to_real())
        # The sign is compared too, since a value that wraps into an unsigned type wraps back again.
        lost = (converted.to(values.dtype) != values) | ((converted.double() < 0) != (values.double() < 0))
    else:
        values = torch.view_as_real(values) if values.is_complex() else values
        values = values if values.itemsize > 1 else values.float()  # float8 has few operators
        lost = (values.abs() > min(_range(target)[1], _range(values.dtype)[1])) & values.isfinite()
    if lost.any():
        example = values.flatten()[int(lost.flatten().nonzero()[0])].item()
        raise CheckpointError(
            f"{name} has the value {example} in {where}, which {target} cannot hold. Load it into the saved dtype."
        )


def _is_whole(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _range(dtype: torch.dtype) -> tuple[float, float]:
    limits = torch.iinfo(dtype) if _is_whole(dtype) else torch.finfo(dtype)
    return limits.min, limits.max
