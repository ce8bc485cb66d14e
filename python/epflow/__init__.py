"""Expert parallelism for Mixture-of-Experts models.

The public names are those in `__all__`, here and in the modules that it names. Those that need
torch are imported when first used, so `import epflow` does not import it.
"""

import importlib
from typing import TYPE_CHECKING

from . import _hip, _native, errors  # noqa: F401 (_hip must load before _native)
from .errors import Error

if TYPE_CHECKING:
    from . import balance, deep_ep
    from .bias import update_biases
    from .bootstrap import Bootstrap
    from .gating import gate
    from .group import Group
    from .grouped import grouped_linear
    from .handle import Handle, Sizes
    from .integrations.exchange import group_of
    from .integrations.loading import from_pretrained
    from .integrations.parallelize import parallelize
    from .integrations.recording import record_loads
    from .integrations.uneven import uneven_ranks
    from .layer import MoE
    from .marks import expert_parameters
    from .rebalancing import commit_rebalancing, rebalancer_of
    from .routing import Routing
    from .training import (
        average_gradients,
        clip_grad_norm_,
        distributed_data_parallel,
        full_state_dict,
        load_full_state_dict,
    )

__version__ = _native.version()
__all__ = [
    "Bootstrap",
    "Error",
    "Group",
    "Handle",
    "MoE",
    "Routing",
    "Sizes",
    "average_gradients",
    "balance",
    "clip_grad_norm_",
    "commit_rebalancing",
    "deep_ep",
    "distributed_data_parallel",
    "errors",
    "expert_parameters",
    "from_pretrained",
    "full_state_dict",
    "gate",
    "group_of",
    "grouped_linear",
    "load_full_state_dict",
    "parallelize",
    "rebalancer_of",
    "record_loads",
    "uneven_ranks",
    "update_biases",
]

# The module that holds each lazy name; a submodule holds itself.
_LAZY = {
    "Bootstrap": "bootstrap",
    "Group": "group",
    "Handle": "handle",
    "MoE": "layer",
    "Routing": "routing",
    "Sizes": "handle",
    "average_gradients": "training",
    "balance": "balance",
    "clip_grad_norm_": "training",
    "commit_rebalancing": "rebalancing",
    "deep_ep": "deep_ep",
    "distributed_data_parallel": "training",
    "expert_parameters": "marks",
    "from_pretrained": "integrations.loading",
    "full_state_dict": "training",
    "gate": "gating",
    "group_of": "integrations.exchange",
    "grouped_linear": "grouped",
    "load_full_state_dict": "training",
    "parallelize": "integrations.parallelize",
    "rebalancer_of": "rebalancing",
    "record_loads": "integrations.recording",
    "uneven_ranks": "integrations.uneven",
    "update_biases": "bias",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'epflow' has no attribute {name!r}")
    module = importlib.import_module(f".{_LAZY[name]}", __name__)
    globals()[name] = module if _LAZY[name] == name else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
