"""Plan expert placement from recorded loads.

Prints the balance (the heaviest rank's load over the mean) before and after, and writes a plan for
SGLang, TensorRT-LLM or vllm-ascend.
"""

import argparse
import sys
from pathlib import Path

from ..balance.formats import files
from ..balance.formats.loads import RecordedUnder, input_files, read_loads
from ..balance.formats.output import identity, is_open_as, write_atomically
from ..balance.formats.plans import WRITERS, read_plan
from ..balance.planner import MAX_EXPERTS, Floats, require_equal_ranks
from ..balance.report import report_page
from ..balance.study import Deployment, Study, make_study
from ..errors import ArgumentError

# The engines that take only a name in .json, and must be told of spare slots by this setting.
_SPARE_SLOT_SETTINGS = {
    "sglang": ("SGLang", "--ep-num-redundant-experts"),
    "ascend": ("vllm-ascend", "num_redundant_experts"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Limits: {files.MAX_TEXT_BYTES >> 20} MiB a text file, {files.MAX_BINARY_BYTES >> 30} GiB "
        f"a binary file, {files.MAX_LAYERS} layers, {MAX_EXPERTS} experts."
    )
    add = parser.add_argument
    add(
        "loads",
        metavar="LOADS",
        type=Path,
        nargs="+",
        help="CSV, NPY, SGLang's .json or .pt, or TensorRT-LLM's folder; several are added up",
    )
    add("--slots", metavar="P", type=int, required=True, help="experts plus spare slots, a layer")
    add("--ranks", metavar="R", type=int, required=True, help="ranks that share the slots")
    add("--groups", metavar="G", type=int, default=1, help="expert groups, each kept on one node")
    add("--nodes", metavar="N", type=int, default=1, help="nodes that share the ranks")
    add(
        "--decode-rows",
        metavar="N",
        type=int,
        default=0,
        help="plan for decode steps with N choices (tokens times top-k) of all ranks, not for rows",
    )
    add("--previous", metavar="PLAN", type=Path, help="the plan in force, in any of the formats")
    add(
        "--max-moved",
        metavar="SHARE",
        type=float,
        help="with --previous: the share of each layer's slots that may change, such as 0.1",
    )
    add(
        "--recorded-under",
        metavar="PLAN",
        help="the loads count by slot of this plan, as TensorRT-LLM's do while its balancer is on; "
        "or none, if they count by expert",
    )
    add("--format", choices=list(WRITERS), default="sglang", help="default: %(default)s")
    add("-o", "--output", metavar="PLAN", type=Path, help="the plan file to write")
    add("--report", metavar="HTML", type=Path, help="the report to write, one page")


def run(options: argparse.Namespace) -> None:
    _check_options(options)
    _check_outputs(options)
    deployment = Deployment(
        options.slots, options.ranks, options.groups, options.nodes, options.decode_rows
    )
    in_force = read_plan(options.previous, deployment.ranks) if options.previous else None
    recorded_under: RecordedUnder = options.recorded_under
    if path := _recording_plan(options):
        # A pipe can be read only once.
        recorded_under = in_force if path == options.previous else read_plan(path, None)
    recording = read_loads(options.loads, recorded_under, in_force)
    previous, moe_layers = None, recording.moe_layers
    if in_force:
        layers, experts = recording.table.shape
        shape = (layers, experts, deployment.slots)
        previous, moe_layers = in_force.fit(shape, recording.moe_layers, recording.notes)
    study = make_study(recording, deployment, previous, options.max_moved)
    study.notes.extend(_advice(options, study))

    # The plan goes last, so that a command that fails has left the plan in force alone.
    if options.report:
        source = ", ".join(files.display_name(path.name or path) for path in options.loads)
        write_atomically(options.report, report_page(study, source))
    if options.output:
        text = WRITERS[options.format](study.full_plan, moe_layers, deployment.ranks)
        write_atomically(options.output, text)
    _print_summary(options, study, len(moe_layers))


def _recording_plan(options: argparse.Namespace) -> Path | None:
    return None if options.recorded_under in (None, "none") else Path(options.recorded_under)


def _check_options(options: argparse.Namespace) -> None:
    require_equal_ranks(options.slots, options.ranks, "--slots", "--ranks")
    if not 0 <= options.decode_rows < 1 << 31:
        raise ArgumentError(f"--decode-rows is {options.decode_rows}; it counts a step's choices")
    if options.max_moved is not None and not options.previous:
        raise ArgumentError("--max-moved needs --previous, the plan to count the moves from")
    if options.max_moved is not None and not 0 <= options.max_moved <= 1:
        raise ArgumentError(
            f"--max-moved is {options.max_moved:g}; it is a share of the slots, from 0 to 1"
        )


def _check_outputs(options: argparse.Namespace) -> None:
    """Only the plan may replace an input, and only a previous plan's file that holds no more."""
    taken = {identity(file): "the loads" for path in options.loads for file in input_files(path)}
    previous = identity(options.previous) if options.previous else None
    if (plan := _recording_plan(options)) and identity(plan) != previous:
        taken[identity(plan)] = "the plan that the loads were recorded under"
    if previous and files.read_magic(options.previous).startswith(files.ZIP_MAGIC):
        taken.setdefault(previous, "the dump that holds the previous plan")
    for flag, path in (("-o", options.output), ("--report", options.report)):
        if path:
            name = files.display_name(path)
            # A terminal may be both the input and the output.
            if identity(path) in taken and not path.is_char_device():
                raise ArgumentError(f"{flag} {name} would overwrite {taken[identity(path)]}")
            if path.is_dir():
                raise ArgumentError(f"{flag} {name} is a folder; name a file")
            if not path.parent.is_dir():
                raise ArgumentError(f"{flag} {name}: its folder does not exist")
            taken[identity(path)] = "the plan"
        taken.setdefault(previous, "the previous plan")


def _advice(options: argparse.Namespace, study: Study) -> list[str]:
    advice = []
    if (options.groups > 1) != (options.nodes > 1):
        advice.append("groups are kept on nodes only if --groups and --nodes are both above 1")
    if not options.output:
        return advice
    if options.format in _SPARE_SLOT_SETTINGS:
        engine, setting = _SPARE_SLOT_SETTINGS[options.format]
        if options.output.suffix != ".json":
            advice.append(f"{engine} reads this plan only from a file whose name ends in .json")
        if spare := options.slots - study.loads.shape[1]:
            advice.append(f"{engine} needs {setting} set to {spare}, the number of spare slots")
    if options.format == "ascend":
        by_rank = study.plan.slot_to_expert.reshape(-1, options.slots // options.ranks).tolist()
        if any(len(set(experts)) < len(experts) for experts in by_rank):
            advice.append("a rank holds an expert twice, which vllm-ascend may refuse")
    return advice


def _print_summary(options: argparse.Namespace, study: Study, moe_layers: int) -> None:
    def mean_and_worst(balance: Floats) -> str:
        return f"{balance.mean():.4f}  (worst layer {balance.max():.4f})"

    lines = {
        "balance before": f"{mean_and_worst(study.before.balance)}  {study.baseline}",
        "balance after": mean_and_worst(study.after.balance),
        "lower bound": f"{study.plan.bound.mean():.4f}",
        "slots moved": study.moves + ("" if study.has_previous else "; there is no previous plan"),
        "plan": "not written; name a file with -o",
    }
    if options.output:
        lines["plan"] = f"{files.display_name(options.output)}  ({options.format})"
        written = len(study.full_plan) if options.format == "sglang" else moe_layers
        fates = {
            "keep their rows": written - len(study.layers),
            "are left out": len(study.full_plan) - written,
        }
        if idle := [f"{count} without load {fate}" for fate, count in fates.items() if count]:
            lines["other layers"] = "; ".join(idle)
    if options.report:
        lines["report"] = files.display_name(options.report)
    # A file that is written to standard output has it to itself.
    taken = any(path and is_open_as(path, 1) for path in (options.output, options.report))
    stream = sys.stderr if taken else sys.stdout
    print(study.shape, file=stream)
    for name, text in lines.items():
        print(f"{name:<16}{text}", file=stream)
    for note in dict.fromkeys(study.notes):
        print(f"note: {note}", file=sys.stderr)
