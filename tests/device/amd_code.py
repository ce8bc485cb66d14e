"""amd_code.py LLVM_FOLDER LIBRARY PROBES: checks the gfx942 machine code of a HIP build.

The instructions that it expects are those of gfx942's memory model, in LLVM's "User Guide for
AMDGPU Backend": `sc0 sc1` is system scope, and `sc1` alone the GPU's.
"""

import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
# A few temporaries. A kernel that copied its arguments to scratch memory would take hundreds.
MOST_SCRATCH_BYTES = 64

DRAIN = r"s_waitcnt vmcnt\(0\)"
WRITE_BACK, INVALIDATE = "buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1"
FLAG_STORE = r"(global|flat)_store_dwordx2 .* sc0 sc1"
FLAG_LOAD = r"(global|flat)_load_dwordx2 .* sc0 sc1"
# Not s_load: no fence invalidates the scalar cache.
ROW_LOAD = r"global_load_dwordx2 (?!.* sc)"
RELEASE = [WRITE_BACK, DRAIN, FLAG_STORE]
ACQUIRE = [FLAG_LOAD, DRAIN, INVALIDATE]

PROBES = {
    "probe_release": ["global_store", DRAIN, "s_barrier", *RELEASE],
    "probe_acquire": [*ACQUIRE, ROW_LOAD],
    "probe_acquire_seen": [*ACQUIRE, ROW_LOAD],
    "probe_between_blocks": [r"global_load_dword (?!.* sc0).* sc1", r"global_store_dword .* sc1"],
}
# The exchange's kernels, by name. Senders also await flags.
SENDERS = ("send_rows", "send_sums", "send_fp8_sums", "move_rows", "sum_rows")
RECEIVERS = ("receive_rows", "receive_sums", "receive_fp8_sums")


class Kernel(NamedTuple):
    name: str
    facts: dict
    code: list


def code_objects(path):
    """A bundle begins with a table of (offset, size, name)."""
    data = Path(path).read_bytes()
    for bundle in re.finditer(BUNDLE, data):
        (count,) = struct.unpack_from("<Q", data, bundle.end())
        at = bundle.end() + 8
        for _ in range(count):
            offset, size, length = struct.unpack_from("<3Q", data, at)
            at += 24 + length
            if b"gfx942" in data[at - length : at]:
                yield data[bundle.start() + offset :][:size]


def kernels_of(llvm, path):
    for elf in code_objects(path):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(elf)
            notes, listing = (
                subprocess.check_output([Path(llvm, tool), option, file.name], text=True)
                for tool, option in (("llvm-readelf", "--notes"), ("llvm-objdump", "-d"))
            )
        parts = re.split(r"^[0-9a-f]+ <(.*)>:$", listing, flags=re.M)
        bodies = dict(zip(parts[1::2], parts[2::2], strict=True))
        for entry in notes.split("- .agpr_count")[1:]:
            facts = dict(re.findall(r"^    \.(\w+): +(\S+)$", entry, re.M))
            lines = bodies[facts["name"]].splitlines()
            yield Kernel(facts["name"], facts, [line.split("//")[0].strip() for line in lines])


def has_in_order(code, patterns):
    rest = iter(code)
    return all(any(map(re.compile(pattern).match, rest)) for pattern in patterns)


def is_drained_at(code, at, step):
    """Whether, going that way from `at`, a wait for all memory comes before any store."""
    for index in range(at + step, len(code) if step > 0 else -1, step):
        if re.match(DRAIN, code[index]):
            return True
        if re.match(r"(global|flat)_(store|atomic)|s_swappc", code[index]):
            return False
    return False


def is_named(kernel, name):
    return f"{len(name)}{name}I" in kernel.name


def faults_of(kernel):
    facts, code = kernel.facts, kernel.code
    if facts["wavefront_size"] != "64":
        yield "its waves do not have 64 lanes"
    if facts["vgpr_spill_count"] != "0":
        yield f"it spills {facts['vgpr_spill_count']} registers to memory"
    # These only pack rows for a transport that the host drives. Some of them copy their arguments.
    staged = "stage_args" in kernel.name
    if not staged and int(facts["private_segment_fixed_size"]) > MOST_SCRATCH_BYTES:
        yield f"it takes {facts['private_segment_fixed_size']} bytes of scratch memory"
    for at, line in enumerate(code):
        if line == "s_barrier" and not is_drained_at(code, at, -1):
            yield "a store may be under way at a barrier"
        elif line.startswith("buffer_wbl2") and not is_drained_at(code, at, 1):
            yield "a store may overtake a release"
        elif line.startswith("v_cvt") and ("fp8" in line or "bf8" in line):
            yield f"it converts to or from FP8's FNUZ form: {line}"
    sends = not staged and any(is_named(kernel, name) for name in SENDERS)
    if sends and not has_in_order(code, RELEASE):
        yield "it releases no flag at system scope"
    awaits = sends or any(is_named(kernel, name) for name in RECEIVERS)
    if awaits and not has_in_order(code, ACQUIRE):
        yield "it acquires no flag at system scope"
    if awaits and not has_in_order(code, ["s_memrealtime"]):
        yield "its waits read no clock"
    if kernel.name in PROBES and not has_in_order(code, PROBES[kernel.name]):
        yield "its instructions are not the memory model's:\n" + "\n".join(code)


def planted_faults_are_found(kernels):
    """Weakens a real kernel in each way that matters."""
    sender = next(kernel for kernel in kernels if is_named(kernel, SENDERS[0]))
    for old, new in (
        (WRITE_BACK, "buffer_wbl2 sc1"),
        (INVALIDATE, "buffer_inv sc1"),
        ("vmcnt(0) lgkmcnt(0)", "lgkmcnt(0)"),
        ("s_endpgm", "v_cvt_pk_fp8_f32"),
    ):
        weaker = sender._replace(code=[line.replace(old, new) for line in sender.code])
        if not any(faults_of(weaker)):
            yield f"the check misses {new} in place of {old}"


def main(llvm, *paths):
    kernels = [kernel for path in paths for kernel in kernels_of(llvm, path)]
    faults = sorted(
        {f"{kernel.name}: {fault}" for kernel in kernels for fault in faults_of(kernel)}
    )
    faults += [
        f"there is no kernel {name}"
        for name in (*SENDERS, *RECEIVERS, *PROBES)
        if not any(is_named(kernel, name) or kernel.name == name for kernel in kernels)
    ]
    faults = faults or list(planted_faults_are_found(kernels))
    print(*faults, f"{len(kernels)} kernels, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
