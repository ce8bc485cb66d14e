"""The exceptions that stand for the library's statuses."""

import builtins

__all__ = [
    "AbortedError",
    "ArgumentError",
    "CapacityError",
    "Error",
    "ExpertIdError",
    "MismatchError",
    "OutOfMemoryError",
    "PeerError",
    "TimeoutError",
    "UnavailableError",
]


class Error(RuntimeError):
    """The base of epflow's errors, and itself a failure of the operating system or of CUDA."""


class ArgumentError(Error, ValueError):
    """An argument breaks a rule. One of the wrong type or dtype raises TypeError instead."""


class UnavailableError(Error):
    """This build or machine lacks what was asked for."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed, or the arena is full."""


class TimeoutError(Error, builtins.TimeoutError):
    """A peer stayed silent past the deadline. The group needs a reset."""


class AbortedError(Error):
    """A wait was cut short by `Group.abort` or Ctrl-C. The group needs a reset."""


class MismatchError(Error):
    """Ranks disagree on a config or a call. The group needs a reset."""


class PeerError(Error):
    """Another rank refused or failed this call."""


class CapacityError(Error):
    """More rows came than the capacity holds."""


class ExpertIdError(Error):
    """An id was out of range, and was dropped."""


# In the order of epf_status.
BY_STATUS = (
    Error,
    ArgumentError,
    UnavailableError,
    OutOfMemoryError,
    Error,
    TimeoutError,
    AbortedError,
    MismatchError,
    PeerError,
    CapacityError,
    ExpertIdError,
)

# Ends the messages about tools that take a rank's plain experts for replicated tensors.
MESH_ADVICE = "use epflow.parallelize(model, mesh), whose experts are DTensors"
