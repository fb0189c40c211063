"""The private parts of FSDP2 that replication uses, above all its parameter group, here with another way of reducing.

Every rank reduces every unit's trainable parameters, in one order, whichever of them it has used.

FSDP2 computes with stand-ins for the parameters. Here a module has those only during a forward or a backward pass, and
at the end of each backward pass their gradients move to the parameters, reduced or not. So between passes, as under
DDP, the parameters and their `.grad` are all the state there is.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import ShardedState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import _get_module_fsdp_state
from torch.distributed.tensor import DTensor

from rankwise.parallel.errors import ParallelError

_BROADCAST_BYTES = 250 << 20  # as DDP has it
_replicate: Any = replicate


class ReplicatedGroup(FSDPParamGroup):
    state: Any  # its module's FSDP state
    calls = 0  # forward calls whose backward has not come yet
    in_doubt = done = finalized = False
    pending: tuple[Tensor, list[Any], list[bool], Any] | None = None
    stand_ins_are_hidden = False
    is_used_before_forward = False  # as by a penalty, whose gradient then comes last
    after_reduction: Callable[[], None] | None = None  # of the whole model

    def hide_stand_ins(self) -> None:
        """Unlike resharding, this keeps their memory, which a backward pass may yet read."""
        if self.is_unsharded and self.reshard_after_backward:
            for each in self.fsdp_params:
                each._setattr_on_modules(each.sharded_param)
                each.sharded_state = ShardedState.SHARDED
            self._sharded_state, self.stand_ins_are_hidden = ShardedState.SHARDED, True

    def show_stand_ins(self) -> None:
        if self.stand_ins_are_hidden:
            self._to_unsharded()

    def _to_unsharded(self) -> None:
        self.stand_ins_are_hidden = False
        super()._to_unsharded()  # type: ignore[no-untyped-call]

    @property
    def reshard_after_backward(self) -> bool:
        return vars(self)["reshard_after_backward"]

    @reshard_after_backward.setter
    def reshard_after_backward(self, value: bool) -> None:
        """A pipeline turns it off before a backward pass, and then looks for `model.parameters()` in the graph."""
        vars(self)["reshard_after_backward"] = value
        if not value:
            self.show_stand_ins()

    def pre_backward(self, *args: Any) -> None:
        """Activation checkpointing may run any module again, whether or not its own unit has seen the pass begin."""
        if self.stand_ins_are_hidden:
            for group in self._in_order()[0]:
                group.show_stand_ins()
        super().pre_backward(*args)

    def wait_for_unshard(self) -> None:
        """FSDP2 would copy the parameters for each step. With nothing to gather or cast, they are used in place."""
        if not self._all_gather_result or not all(map(_is_usable_as_it_is, self.fsdp_params)):
            with torch.inference_mode(False), torch.no_grad():  # the copies are made once, and used in training too
                return super().wait_for_unshard()
        with torch.inference_mode(False):
            for each in self.fsdp_params:
                if vars(each).get("rankwise_source") is not each._sharded_param_data:
                    vars(each).pop("_unsharded_param", None)
                    vars(each)["rankwise_source"] = each._sharded_param_data
                    each.all_gather_outputs = [each._sharded_param_data]
                    each.init_unsharded_param()
                    each.all_gather_outputs = []  # or resharding would free them
        self._to_unsharded()
        self._all_gather_result = None
        return None

    def _register_post_backward_hook(self, args: Any, kwargs: Any) -> Any:
        # A reentrant checkpoint calls it during the backward pass, any number of times.
        self.in_doubt |= not torch.is_grad_enabled() or in_backward()
        self.calls += torch.is_grad_enabled()
        for each in self.fsdp_params:
            if (own := each.unsharded_param).requires_grad and not own._post_accumulate_grad_hooks:
                own.register_post_accumulate_grad_hook(self._expect_the_end)
        return super()._register_post_backward_hook(args, kwargs)

    def _expect_the_end(self, _: Tensor) -> None:
        """FSDP2 learns of a backward pass from the outputs, and misses one inside an object or changed in place."""
        self.state._register_root_post_backward_final_callback()

    def post_backward(self, *_: Any) -> None:
        self._training_state = TrainingState.POST_BACKWARD
        if not self.reduces:
            self._keep_unreduced()
        if torch.is_grad_enabled():  # the pass is building a graph of its own, which will read them again
            self.hide_stand_ins()
        elif self.reshard_after_backward:
            self.reshard()
        self.calls -= 1
        self.done = self.calls == 0 and not (self.in_doubt or self.is_used_before_forward)
        ours, everyone = self._in_order()
        # Beside fully_shard's collectives, a rank that skipped a unit would start ours at another point.
        for group in ours if self.state._state_ctx.is_last_backward and len(ours) == everyone else ():
            if not group.done:
                break
            group.launch()

    def finalize_backward(self) -> None:
        super().finalize_backward()  # type: ignore[no-untyped-call]
        self.finalized, (ours, _) = True, self._in_order()
        if all(group.finalized for group in ours):
            for group in ours:
                group.launch()
            for group in ours:
                group.finish()
            for group in ours:
                if group.reduces and group.after_reduction:
                    group.after_reduction()

    @torch.no_grad()
    def _keep_unreduced(self) -> None:
        for each in self.fsdp_params:
            if (grad := _take_new_gradient(each)) is None:
                continue
            parameter = each.sharded_param
            if parameter.grad is None:
                parameter.grad = each.to_sharded_dtensor(grad.to(parameter.dtype).contiguous())
            else:
                parameter.grad.to_local().add_(grad)  # type: ignore[attr-defined]

    @property
    def reduces(self) -> bool:
        return self.reduce_grads and self.all_reduce_grads

    def _in_order(self) -> tuple[list["ReplicatedGroup"], int]:
        context = self.state._state_ctx  # all the model's states share it, once it has run
        if "rankwise_groups" not in vars(context):
            states = dict.fromkeys(context.all_states)  # torch 2.11 lists a state once for each of its modules
            groups = [group for state in reversed(states) for group in _groups_of(state)]
            context.rankwise_groups = [each for each in groups if isinstance(each, ReplicatedGroup)], len(groups)
        return context.rankwise_groups

    @torch.no_grad()
    def launch(self) -> None:
        """One buffer holds the gradients, and then a flag for each that says whether this rank had one."""
        trainable = [each for each in self.fsdp_params if each.sharded_param.requires_grad]
        if self.pending or not self.reduces or not trainable:
            return
        sizes = [each.sharded_size.numel() for each in trainable]
        dtype = self._reduce_dtype or trainable[0].param_dtype or trainable[0].sharded_param.dtype
        flat = torch.empty(sum(sizes) + len(sizes), dtype=dtype, device=self.device)
        group = self._all_reduce_process_group
        *rooms, flags = flat.split_with_sizes([*sizes, len(sizes)])
        grads, scale = [*map(_take_whole_gradient, trainable)], 1 / (self.gradient_divide_factor or group.size())
        for room, grad in zip(rooms, grads, strict=True):
            if grad is None:
                room.zero_()
            else:
                torch.mul(grad.to(dtype), scale, out=room.view(grad.shape))
        used = [each is not None for each in grads]
        flags.fill_(1) if all(used) else flags.copy_(torch.tensor(used))
        work = dist.all_reduce(flat, group=group, async_op=True) if group.size() > 1 else None
        self.pending = (flat, trainable, used, work)

    @torch.no_grad()
    def finish(self) -> None:
        pending, self.pending, self.calls = self.pending, None, 0
        self.in_doubt = self.done = self.finalized = False
        if self.reshard_after_backward:
            self.reshard()
        if pending is None:
            self._keep_unreduced()
            return
        flat, trainable, used, work = pending
        if work:
            work.wait()
        if any(_take_new_gradient(each) is not None for each in trainable):
            raise ParallelError(
                f"A parameter of {self._module_fqn} got a gradient after its unit was reduced, so something "
                "outside the unit uses it. Give apply_replicate a unit_bytes larger than the model."
            )
        has_late_gradient = any(each.sharded_param.grad is not None for each in trainable)
        if self._all_reduce_hook:
            self._all_reduce_hook(flat[: -len(used)])
        # A parameter that no rank used keeps no gradient, so that the optimiser leaves it alone.
        anywhere = used if all(used) else flat[-len(used) :].tolist()
        sizes = [each.sharded_size.numel() for each in trainable]
        values = flat[: -len(used)].to(trainable[0].sharded_param.dtype).split_with_sizes(sizes)
        for each, value, wanted in zip(trainable, values, anywhere, strict=True):
            if wanted:
                reduced, late = each.to_sharded_dtensor(value.view(each.sharded_size)), each.sharded_param.grad
                each.sharded_param.grad = reduced if late is None else reduced + late
        if has_late_gradient:
            self.is_used_before_forward = True
            self.launch()
            self.finish()
            return
        for parameter in (each.sharded_param for each in trainable if each.sharded_param.grad is not None):
            for hook in (parameter._post_accumulate_grad_hooks or {}).values():
                hook(parameter)

    def _reset_iter_state(self) -> None:
        super()._reset_iter_state()
        self.pending, self.calls, self.in_doubt, self.done, self.finalized = None, 0, False, False, False


def _is_usable_as_it_is(parameter: Any) -> bool:
    plain = type(parameter._sharded_local_tensor) is Tensor and not parameter.all_gather_outputs
    return plain and parameter.param_dtype in (None, parameter.orig_dtype)


def _take_new_gradient(each: Any) -> Tensor | None:
    """The stand-in's, dense, after the hooks that the user has put on the parameter."""
    if not hasattr(each, "_unsharded_param") or each.unsharded_param.grad is None:
        return None
    grad, each.unsharded_param.grad = each.unsharded_grad_data, None
    grad = grad.to_dense() if grad.is_sparse else grad
    for hook in (each.sharded_param._backward_hooks or {}).values():
        grad = changed if (changed := hook(grad)) is not None else grad
    return grad


def _take_whole_gradient(each: Any) -> Tensor | None:
    """With what the parameter has so far. Averaging leaves the part of that which is reduced already as it is."""
    new, parameter = _take_new_gradient(each), each.sharded_param
    if parameter.grad is None:
        return new
    held, parameter.grad = parameter.grad.redistribute(placements=parameter.placements).to_local(), None
    return held if new is None else held + new


def replicate_unit(unit: list[nn.Module], mesh: DeviceMesh, policy: MixedPrecisionPolicy) -> list[ReplicatedGroup]:
    """Applies PyTorch's `replicate`, and takes over the parameter groups that it makes."""
    _replicate(unit if len(unit) > 1 else unit[0], mesh=mesh, mp_policy=policy)
    state = _replicate.state(unit[0])
    # So that fully_shard's modules are under this root too, or a pipeline would never reduce their gradients.
    state._get_state_for_module = _get_module_fsdp_state
    for group in _groups_of(state):
        group.__class__, group.state = ReplicatedGroup, state
    return _groups_of(state)


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.11


def watch_for_backward(model: nn.Module, outputs: Any) -> None:
    """Has the replicated model learn when a backward pass reaches any tensor in `outputs`."""
    _replicate.state(model)._register_pre_backward_hook(outputs)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def broadcast(tensors: list[Tensor], mesh: DeviceMesh) -> None:
    """From the mesh's first rank, in a few large messages."""
    if mesh.size() > 1 and tensors:
        torch._C._distributed_c10d._broadcast_coalesced(mesh.get_group(), tensors, _BROADCAST_BYTES, 0)


def local_of(tensor: Tensor) -> Tensor:
    """Unlike `to_local`, it is the very tensor, and autograd does not see the call."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def children_of(module: nn.Module) -> list[nn.Module]:
    """Unlike `children`, it gives a module as often as it occurs."""
    return [child for child in module._modules.values() if child is not None]


def place_of(managed: Any) -> tuple[nn.Module, str]:
    """The module that holds one of FSDP2's parameters, and its name there."""
    return managed._module_info.module, managed._module_info.param_name


def stand_in_for(managed: Any, default: Any) -> Any:
    """The tensor that takes a parameter's place in the graph, once a forward pass has made it."""
    return getattr(managed, "_unsharded_param", default)


def set_local(managed: Any, local: Tensor) -> None:
    managed.sharded_param._local_tensor = local
    managed._sharded_param_data = local.view(-1)


def copy_hooks(source: Tensor, target: Tensor) -> None:
    for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(source, hooks):
            setattr(target, hooks, getattr(source, hooks))


def wrap_backward(wrap: Callable[[Any], Any]) -> None:
    """Both `backward` and `autograd.grad` go through the function that `wrap` gets, and its result replaces it."""
    autograd: Any = torch.autograd
    autograd._engine_run_backward = wrap(autograd._engine_run_backward)
