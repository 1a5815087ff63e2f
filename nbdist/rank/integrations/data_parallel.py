"""Says among which ranks a DDP or FSDP2 model averages its gradients."""

import sys
from typing import Any

from nbdist.group.reconfigurable import ReconfigurableGroup
from nbdist.rank.integrations import models

_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks")


def group_of(model: Any) -> Any:
    """Give a group whose ranks should each have their own batch, or None if it has none of ours."""
    if not models.is_sharded(model):
        return model.process_group
    states = model._get_fsdp_state()._state_ctx.all_states
    meshes = (group.mesh_info for state in states for group in models.param_groups(state))
    mesh = next(meshes, None)
    groups = (getattr(mesh, f"{kind}_process_group", None) for kind in ("shard", "replicate"))
    return next((g for g in groups if isinstance(g, ReconfigurableGroup) and g.size() > 1), None)


def has_own_hook(model: Any) -> bool:
    """Say whether a DDP model has a communication hook that may give each rank another result."""
    hooks = () if models.is_sharded(model) else model._comm_hooks
    homes = (getattr(hook, "__module__", "").rpartition(".")[2] for hook, _ in hooks)
    return any(home not in _AVERAGING_HOOKS for home in homes)


def sharded_parts(model: Any) -> list[Any]:
    """Give a model's FSDP2 modules, also in a script, where nothing has watched them being made."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [each for each in model.modules() if isinstance(each, kind)]


def holds_unreduced_gradients(model: Any) -> bool:
    """Say whether FSDP2 has accumulated whole gradients in a model, with its reduction off."""
    states = (each._get_fsdp_state() for each in sharded_parts(model))
    groups = (group for state in states for group in models.param_groups(state))
    weights = (weight for group in groups for weight in group.fsdp_params)
    return any(each is not None for weight in weights for each in models.unreduced(weight))
