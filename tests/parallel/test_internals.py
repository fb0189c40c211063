"""The private APIs that the rules and replication lean on. When PyTorch changes one, its test here says which."""

import inspect

import pytest
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from rankwise.parallel import internals

USED = {
    type(internals._propagator): "propagate_op_sharding_non_cached op_single_dim_strategy_funcs op_to_schema_info",
    type(internals._dispatcher): (
        "_custom_op_handlers redistribute_local_args wrap _propagate_op_sharding_dispatch_slow_path "
        "_dispatch_get_local_results_slow_path"
    ),
    FSDPParamGroup: "post_backward finalize_backward _register_post_backward_hook wait_for_unshard all_reduce_grads",
    FSDPParam: "accumulate_unsharded_grad_if_needed to_accumulated_grad_if_needed init_unsharded_param",
    FSDPState: "_get_state_for_module _state_ctx _fsdp_param_group _register_root_post_backward_final_callback",
}


@pytest.mark.parametrize("owner", USED, ids=lambda each: each.__name__)
def test_it_has_what_is_used(owner):
    source = inspect.getsource(owner)
    assert [name for name in USED[owner].split() if f"def {name}(" not in source and f"self.{name}" not in source] == []
