"""What the plug-ins share: the setting, and the checks that come before any change to an engine."""

import importlib
import inspect
import logging
import os
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ...errors import ArgumentError

Change: TypeAlias = Callable[[], None]
# Looks for its hooks, and gives the change to make, or None if there is nothing to do.
Part: TypeAlias = Callable[[], Change | None]


class HookError(Exception):
    """The engine is not as the plug-in knows it."""


def find(name: str, kind: type = object) -> Any:
    """Gives what `module:attribute` names."""
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise HookError(f"{name} is not there ({error})") from None
    if not isinstance(found, kind):
        raise HookError(f"{name} is a {type(found).__name__}, not a {kind.__name__}")
    return found


def find_call(name: str, parameters: str) -> Any:
    """Gives a function or class that has exactly these parameters, which spaces separate."""
    found = find(name)
    actual = list(inspect.signature(found).parameters) if callable(found) else []
    if actual != parameters.split():
        raise HookError(
            f"{name} takes ({', '.join(actual)}), not ({', '.join(parameters.split())})"
        )
    return found


def release_of(version: str) -> tuple[int, ...]:
    """The major and minor numbers. A version without them sorts before all others."""
    found = re.match(r"([0-9]+)\.([0-9]+)", version)
    return tuple(map(int, found.groups())) if found else ()


@dataclass
class Plugin:
    engine: str
    """The name of its package."""
    tried: str
    """The release that the plug-in was written for."""
    parts: Mapping[str, Part]
    on_load: Part = lambda: None
    """A part that goes with any choice of the others."""
    loaded: bool = False

    @property
    def setting(self) -> str:
        return f"EPFLOW_{self.engine.upper()}"

    @property
    def log(self) -> logging.Logger:
        """Under the engine's own logger, so as to get its handlers and level."""
        return logging.getLogger(f"{self.engine}.epflow")

    @property
    def version(self) -> str:
        return str(getattr(importlib.import_module(self.engine), "__version__", "unknown"))

    def load(self) -> None:
        """Makes all of the chosen changes, or none."""
        if self.loaded:
            return
        chosen, version = self._chosen_parts(), self.version
        try:
            if release_of(version) < release_of(self.tried):
                raise HookError(f"it needs release {self.tried} or later")
            changes = {name: self._prepare(name, chosen) for name in chosen}
            common = self.on_load()
        except HookError as error:
            self.log.warning("epflow changes nothing in %s %s: %s", self.engine, version, error)
            return
        for change in filter(None, (*changes.values(), common)):
            change()
        self.loaded = True
        if release_of(version) > release_of(self.tried):
            message = "epflow's plug-in was tried with %s %s, and this is %s; its hooks are there"
            self.log.warning(message, self.engine, self.tried, version)
        active = ", ".join(name for name, change in changes.items() if change)
        # The engines may load plug-ins before they set up logging, when only warnings show.
        self.log.warning("epflow's plug-in is on, with %s", active or "nothing to change")

    def _prepare(self, name: str, chosen: list[str]) -> Change | None:
        try:
            return self.parts[name]()
        except HookError as error:
            if others := ",".join(other for other in chosen if other != name):
                raise HookError(f"{error}; {self.setting}={others} goes without {name}") from None
            raise

    def _chosen_parts(self) -> list[str]:
        text = os.environ[self.setting].strip()
        names = list(self.parts) if text == "1" else [name.strip() for name in text.split(",")]
        if not set(names) <= set(self.parts):
            raise ArgumentError(
                f"{self.setting} is {text!r}; it must be 0, 1, or a list with commas of any of "
                f"{', '.join(self.parts)}"
            )
        return [name for name in self.parts if name in names]
