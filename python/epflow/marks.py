"""Which of a model's parameters are experts, and so differ from rank to rank."""

from collections.abc import Iterator

from torch import nn

from .group import Group

_MARK = "_epflow_group"


def mark_experts(module: nn.Module, group: Group) -> None:
    """Declares that the module's own parameters hold this rank's experts along dimension 0."""
    setattr(module, _MARK, group)


def group_of_experts(module: nn.Module) -> Group | None:
    group: Group | None = vars(module).get(_MARK)
    return group


def split_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter, Group]]:
    for prefix, module in model.named_modules():
        if (group := group_of_experts(module)) is not None:
            for name, parameter in module.named_parameters(prefix, recurse=False):
                yield name, parameter, group


def expert_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Gives the parameters that differ from rank to rank, by name."""
    return {name: parameter for name, parameter, _ in split_parameters(model)}
