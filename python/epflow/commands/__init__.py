"""The `epflow` command.

Each subcommand is a module here. Its docstring is its help, `add_arguments(parser)` declares its
options, and `run(options)` does the work.
"""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import Error
from . import check, info, plan

_SUBCOMMANDS = {"check": check, "info": info, "plan": plan}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="epflow", description="Expert parallelism for Mixture-of-Experts models."
    )
    parser.add_argument("--version", action="version", version=f"epflow {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _SUBCOMMANDS.items():
        about = module.__doc__ or ""
        summary = about.partition("\n")[0]
        module.add_arguments(subparsers.add_parser(name, help=summary, description=about))
    options = parser.parse_args(arguments)
    try:
        _SUBCOMMANDS[options.command].run(options)
    except (Error, OSError) as error:
        print(f"epflow {options.command}: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print(f"epflow {options.command}: out of memory", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
