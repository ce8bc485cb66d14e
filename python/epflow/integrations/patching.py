"""Wraps other libraries' methods where they have no hook."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from ..errors import UnavailableError

_MARK = "_epflow_patched"


def patch_class(owner: type, name: str, function: Callable[..., Any]) -> None:
    """Sends the method's calls to `function(original, self, ...)`, from now on.

    `function` must pass on, as they are, the calls that do not concern epflow's models.
    """
    original = getattr(owner, name, None)
    if original is None:
        raise UnavailableError(
            f"{owner.__module__}.{owner.__name__} has no {name}, through which epflow keeps it "
            "right; use another release of that library, or a later one of epflow"
        )
    if getattr(original, _MARK, False):
        return

    @functools.wraps(original)
    def patched(*arguments: Any, **named: Any) -> Any:
        return function(original, *arguments, **named)

    setattr(patched, _MARK, True)
    setattr(owner, name, patched)


def override(instance: object, name: str, function: Callable[..., Any]) -> None:
    """Gives one object `function` as its method, which a deep copy binds anew."""
    if not hasattr(type(instance), name):
        return

    # torch 2.11 cannot compile a method whose function is a functools.partial.
    @functools.wraps(getattr(type(instance), name))
    def method(*arguments: Any, **named: Any) -> Any:
        return function(*arguments, **named)

    setattr(instance, name, MethodType(method, instance))


@contextlib.contextmanager
def replaced(instance: object, name: str, value: object) -> Iterator[None]:
    """Gives one object another attribute for a while."""
    before = {name: vars(instance)[name]} if name in vars(instance) else {}
    vars(instance)[name] = value
    try:
        yield
    finally:
        del vars(instance)[name]
        vars(instance).update(before)
