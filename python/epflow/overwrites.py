"""Notices when another tool has given a rank another rank's experts.

Plain tensors look replicated, so checkpoint loaders, broadcasts and FSDP may make them equal. After
anything that could have, each rank puts a digest of its first expert in the process group's store,
and reads its neighbour's after the next exchange. No rank waits, so ranks need not agree on when.
"""

import contextlib
import hashlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from ._store_gather import StoreAllGather
from ._torch_private import is_fsdp_managed
from .balance.placement import plan_of
from .errors import MESH_ADVICE, ArgumentError
from .group import Group

_MARK = "_epflow_overwrites"
_SAMPLES = 1024


class OverwriteCheck:
    """Watches one layer's experts."""

    def __init__(self, module: nn.Module, group: Group) -> None:
        self._group = group
        # Counted from the latest all-gather, so that a layer which one rank makes alone does not
        # put the numbers of all later models out of step.
        allgather = group._bootstrap.allgather
        assert isinstance(allgather, StoreAllGather)
        prefix = f"experts/{allgather.gathers_made()}"
        self._key = f"{prefix}/{self._store().add(f'{prefix}/count/{group.rank}', 1)}"
        self._module, self._name = next(
            (each, name)
            for each in module.modules()
            for name, _ in each.named_parameters(recurse=False)
        )
        self._due, self._seen, self.trusts_loads = True, 0, False
        # Values that epflow itself has placed, which may be equal on purpose.
        self._trusted = self._published = ""
        self.trust()
        setattr(module, _MARK, self)
        # A distributed checkpoint is loaded into what `state_dict` gives.
        module.register_state_dict_pre_hook(self._suspect)
        module.register_load_state_dict_post_hook(self._after_load)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy may be one rank's alone, so it has no counterpart to be compared with."""
        vars(self).update(state, _key="")

    def _suspect(self, *arguments: object) -> None:
        self._due = True

    def _after_load(self, *arguments: object) -> None:
        """A compiled pass compares nothing, so the last rank to load does it here."""
        self._due = True
        if self.trusts_loads:
            self.trust()
        elif self.publish():
            self.compare()
        self._due = True

    def _digest(self) -> str:
        weight = getattr(self._module, self._name).detach()
        if type(weight) is not torch.Tensor or weight.is_meta or weight.numel() == 0:
            return ""
        first = weight[0].flatten()
        sample = first[:: max(len(first) // _SAMPLES, 1)].float().cpu().numpy()
        return hashlib.blake2b(sample.tobytes(), digest_size=8).hexdigest()

    def trust(self) -> None:
        self._trusted = self._digest()

    def _store(self) -> Any:
        allgather = self._group._bootstrap.allgather
        return allgather._store if isinstance(allgather, StoreAllGather) else None

    def publish(self) -> bool:
        """Call it before the layer's dispatch. Tells whether `compare` is to follow."""
        if is_compiling():
            return False
        # FSDP replaces the parameter.
        seen = id(getattr(self._module, self._name))
        if not self._due and seen == self._seen:
            return False
        group = self._group
        if group.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        self._due, self._seen = False, seen
        if not self._key or group.masked_ranks() or self._store() is None:
            return False
        if not (digest := self._digest()):
            return False
        plan = plan_of(self._module)
        expert = group.first_expert if plan is None else int(plan[group.first_expert])
        self._published = f"{digest} {expert} {int(digest == self._trusted)}"
        self._store().set(f"{self._key}/{group.rank}", self._published)
        return expert >= 0

    def compare(self) -> None:
        group, store = self._group, self._store()
        other = (group.rank + 1) % group.ranks
        if not store.check([key := f"{self._key}/{other}"]):
            return
        digest, expert, trusted = self._published.split()
        their_digest, their_expert, they_trust = store.get(key).decode().split()
        if digest != their_digest or their_expert in (expert, "-1") or trusted == they_trust == "1":
            return
        found = f"ranks {group.rank} and {other} hold the same weights for different experts"
        if is_fsdp_managed(self._module):
            self._due = True
            raise ArgumentError(
                f"{found}: fully_shard has taken them for shards of one tensor; {MESH_ADVICE}"
            )
        warnings.warn(
            f"{found}. Unless that is meant, a tool has taken the experts for replicated tensors, "
            "and the outputs are wrong. Save and load with epflow.full_state_dict and "
            f"load_full_state_dict, or {MESH_ADVICE}",
            RuntimeWarning,
            stacklevel=2,
        )


def watch_overwrites(module: nn.Module, group: Group) -> OverwriteCheck | None:
    """For plain experts. A `Bootstrap` has no store, nor do torch's tools reach its ranks."""
    has_store = isinstance(group._bootstrap.allgather, StoreAllGather)
    if group.ranks == 1 or not has_store or next(module.parameters(), None) is None:
        return None
    return OverwriteCheck(module, group)


@contextlib.contextmanager
def trusted_load(model: nn.Module) -> Iterator[None]:
    """What the model's experts load inside is what they should hold."""
    checks = [vars(module)[_MARK] for module in model.modules() if _MARK in vars(module)]
    for check in checks:
        check.trusts_loads = True
    try:
        yield
    finally:
        for check in checks:
            check.trusts_loads = False
