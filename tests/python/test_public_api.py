"""The names, signatures, flags and checkpoint keys that users rely on, against their record."""

import argparse
import dataclasses
import inspect
from pathlib import Path

import torch

import epflow
from epflow.commands import check, info, plan

RECORD = Path(__file__).with_name("public_api.txt")


def describe_call(name, function):
    """A keyword has a line of its own, so that adding one changes no line."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    by_place = [each for each in parameters if each.kind != each.KEYWORD_ONLY]
    required = [each for each in parameters if each not in by_place and each.default is each.empty]
    head = [*by_place, "*", *required] if required else by_place
    yield f"{name}({', '.join(map(str, head))})"
    for each in parameters:
        if each not in head:
            default = each.default.__name__ if inspect.isfunction(each.default) else each.default
            yield f"{name} keyword {each.name}={default!r}"


def describe_class(name, kind):
    if issubclass(kind, Exception):
        bases = (base for base in kind.__mro__[1:] if base is not object)
        yield from (f"{name} is a {base.__module__}.{base.__name__}" for base in bases)
        return
    # Of dataclasses, users make only a Bootstrap; and they never make a Handle.
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    if kind is epflow.Bootstrap or not (dataclasses.is_dataclass(kind) or kind is epflow.Handle):
        yield from describe_call(name, kind)
    own = [base for base in kind.__mro__ if base.__module__.startswith("epflow")]
    for member in {member for base in own for member in vars(base)}:
        if member.startswith("_") and member not in ("__enter__", "__exit__"):
            continue
        value = getattr(kind, member)
        if inspect.isfunction(value):
            yield from describe_call(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}"


def describe_module(module):
    for member in module.__all__:
        name, value = f"{module.__name__}.{member}", getattr(module, member)
        yield name
        if inspect.isclass(value):
            yield from describe_class(name, value)
        elif inspect.isfunction(value):
            yield from describe_call(name, value)
        # DeepEP decides what its interface holds.
        elif inspect.ismodule(value) and value is not epflow.deep_ep:
            yield from describe_module(value)


def describe_instances():
    with (
        epflow.Group(experts=2, topk=1, hidden=8, device="cpu") as group,
        epflow.balance.Balancer(2, device="cpu") as balancer,
        epflow.balance.Rebalancer(experts=2, device="cpu") as rebalancer,
    ):
        instances = {
            "Group": group,
            "Handle": group.prepare(torch.zeros(1, 1, dtype=torch.int64)),
            "balance.Balancer": balancer,
            "balance.Rebalancer": rebalancer,
        }
        for name, instance in instances.items():
            yield from (f"epflow.{name}.{each}" for each in vars(instance) if each[0] != "_")
        for key, tensor in epflow.MoE(group, 4, bias=True).state_dict().items():
            yield f"epflow.MoE stores {key} {list(tensor.shape)}"


def describe_commands():
    for command in (check, info, plan):
        parser = argparse.ArgumentParser(add_help=False)
        command.add_arguments(parser)
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                name = f"epflow {command.__name__.rpartition('.')[2]} {flag}"
                yield f"{name} {'required' if action.required else f'default {action.default}'}"
                yield from (f"{name} takes {choice}" for choice in action.choices or ())


def describe():
    return {*describe_module(epflow), *describe_instances(), *describe_commands()}


def read_record():
    return {line for line in RECORD.read_text().splitlines() if not line.startswith("#")}


def test_nothing_recorded_is_gone_or_changed():
    gone = sorted(read_record() - describe())
    assert not gone, "users rely on these:\n" + "\n".join(gone)


def test_everything_public_is_recorded():
    new = sorted(describe() - read_record())
    assert not new, f"add these to {RECORD.name}, or make them private:\n" + "\n".join(new)
