"""`epflow.deep_ep` under DeepEP's name.

This is one file and not a folder, so that it shares no path with an installed DeepEP.
"""

import importlib
import pkgutil
import sys
from types import ModuleType

try:
    import epflow.deep_ep as _source
except ModuleNotFoundError as error:
    if error.name != "epflow":
        raise
    raise ModuleNotFoundError(
        "this deep_ep only forwards to epflow, which is not installed", name="epflow"
    ) from None

__all__ = list(_source.__all__)
__path__: list[str] = []  # a package, in which none of DeepEP's own modules can be found
__version__ = getattr(_source, "__version__", "1.2.1+epflow")


def __getattr__(name: str) -> object:
    return getattr(_source, name)


def __dir__() -> list[str]:
    return dir(_source)


def _alias_modules(package: ModuleType, alias: str) -> None:
    """Imported by path under a second name, a module would define its classes twice."""
    for found in pkgutil.iter_modules(package.__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{package.__name__}.{found.name}")
            sys.modules[f"{alias}.{found.name}"] = module
            if found.ispkg:
                _alias_modules(module, f"{alias}.{found.name}")


_alias_modules(_source, __name__)
