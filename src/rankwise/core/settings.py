"""The environment variables that bear on communication."""

from collections.abc import Mapping

_PREFIXES = ("NCCL_", "RCCL_", "HSA_", "TORCH_NCCL_", "GLOO_", "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING")
_SECRETS = ("SECRET", "PASSWORD", "TOKEN", "PRIVATE")


def communication_settings(environment: Mapping[str, str]) -> dict[str, str]:
    names = sorted(name for name in environment if name.startswith(_PREFIXES))
    return {name: environment[name] for name in names if not any(word in name for word in _SECRETS)}
