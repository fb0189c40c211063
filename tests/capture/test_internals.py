"""The private APIs that recording leans on. When PyTorch changes one, its test here says which."""

import inspect
from functools import partial
from operator import attrgetter

import pytest
import torch
import torch.distributed as dist

from rankwise.capture import internals
from rankwise.capture.operators import NOT_COLLECTIVES, OPERATORS
from rankwise.capture.pauses import PAUSES, name_pauses
from rankwise.traces.vocabulary import activity_of, role_of
from tests.ranks import run_ranks


def test_every_c10d_operator_is_known():
    later = {"gather_into_tensor_"} if torch.__version__ < "2.14" else set()
    assert internals.operator_names("c10d") - NOT_COLLECTIVES == OPERATORS.keys() - later


@pytest.mark.parametrize("name", sorted(OPERATORS.keys() & internals.operator_names("c10d")))
def test_an_operator_has_the_arguments_that_are_read(name):
    operator = OPERATORS[name]
    assert {"process_group", operator.buffer, operator.peer or operator.buffer} <= set(
        internals.operator("c10d", name)[0]
    )
    types = {each.name: str(each.type) for each in getattr(torch.ops.c10d, name).default._schema.arguments}
    assert types[operator.buffer].count("List") == operator.depth


@pytest.mark.parametrize(
    ("owner", "names"),
    [
        (internals.Work, "unbox wait _get_duration _source_rank"),
        (internals.ProcessGroup, "unbox _get_backend _start_coalescing _end_coalescing _enable_collectives_timing"),
        (dist.distributed_c10d, "_update_default_pg _get_default_store _world"),
        (torch.autograd.profiler.profile, "_prepare_trace"),
        (torch.nn.Module, "_call_impl"),
        (torch._C._autograd, "_enable_record_function"),
    ],
)
def test_the_attributes_exist(owner, names):
    assert [name for name in names.split() if not hasattr(owner, name)] == []


def hook_and_undo(_):
    patches, seen = internals.Patches(), []
    redispatch = internals.operator("c10d", "allreduce_")[1]

    def hook(keys, *arguments):
        route = internals.route_of(keys)
        seen.append((internals.ProcessGroup.unbox(arguments[1]) is dist.group.WORLD, route.real, route.on_host))
        return redispatch(route.keys, *arguments)

    patches.kernel("c10d", "allreduce_", hook)
    dist.all_reduce(torch.ones(1))
    patches.undo()
    dist.all_reduce(torch.ones(1))
    mesh = dist.init_device_mesh("cpu", (1,), mesh_dim_names=("dp",))
    return seen, internals.global_ranks(dist.group.WORLD), internals.mesh_groups(mesh) == [mesh.get_group().group_name]


def test_a_kernel_sees_a_call_until_it_is_removed():
    assert run_ranks(hook_and_undo, 1) == [([(True, True, True)], [0], True)]


@pytest.mark.parametrize("event", [each for each in PAUSES if "lightning" not in each and "transformers" not in each])
def test_a_pause_is_wrapped_until_undone_and_its_name_gives_its_cause(event):
    module, path = PAUSES[event]
    if module.startswith("rankwise") and torch.__version__ < "2.8":
        pytest.skip("rankwise.checkpoint needs a later torch")
    find = partial(attrgetter(path), pytest.importorskip(module))
    before, patches = find(), internals.Patches()
    name_pauses(patches)
    assert find() is not before
    assert inspect.unwrap(find()) is inspect.unwrap(before)
    patches.undo()
    assert find() is before
    assert activity_of(role_of("cpu_op", event), event) == ("data_loading" if "Loader" in event else "checkpoint")
