"""Reads the machine code of the HIP kernels for faults that only an AMD GPU would otherwise show.

Usage: check_amd_code.py LLVM_OBJDUMP OBJECT...
"""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Dialect(NamedTuple):
    """How an architecture spells what matters here."""

    streaming: str  # on the accesses of rows
    coherent_load: str
    coherent_store: str
    write_back: str
    invalidate: str


_CDNA2 = Dialect("glc slc", "glc", "", "buffer_wbl2", "buffer_invl2")
_CDNA3 = Dialect("nt", "sc0 sc1", "sc0 sc1", "buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1")
DIALECTS = {"gfx90a": _CDNA2, "gfx942": _CDNA3, "gfx950": _CDNA3}

_MEMORY = re.compile(r"(?:global|flat)_(load|store|atomic)_(\w+)|buffer_(?:wbl2|inv)\w*")
_CACHE_BITS = ("glc", "slc", "sc0", "sc1", "nt")
_WAIT = "wait"
_FLAG, _VECTOR = "dwordx2", "dwordx4"
_WITHOUT_ROWS = r"(Replicas|AwaitWeights|HostCopy|Plan)Kernel|RepostKernel<void"


def memory_steps(lines: list[str]) -> list[str]:
    """A kernel's memory instructions without their operands, and its waits for them."""
    steps = []
    for line in lines:
        name, *words = line.split("//")[0].split() or [""]
        if name == "s_waitcnt" and "vmcnt(0)" in words:
            steps.append(_WAIT)
        elif match := _MEMORY.fullmatch(name):
            kind = list(match.groups()) if match[1] else [name]
            steps.append(" ".join(kind + [word for word in words if word in _CACHE_BITS]))
    return steps


def row_faults(steps: list[str], dialect: Dialect) -> Iterator[str]:
    for kind in ("load", "store"):
        found = {s for s in steps if s.startswith(kind) and s.endswith(f" {dialect.streaming}")}
        if found != {f"{kind} {_VECTOR} {dialect.streaming}"}:
            yield f"rows need 16-byte {kind}s, and have {sorted(found) or 'none'}"


def flag_faults(steps: list[str], dialect: Dialect) -> Iterator[str]:
    def places(step: str) -> list[int]:
        return [at for at, found in enumerate(steps) if found == step.strip()]

    def next_to(at: int, step: int) -> list[str]:
        """The instructions on one side, with any run of waits as one."""
        side = steps[at + step :: step] if at + step >= 0 else []
        waits = next((count for count, found in enumerate(side) if found != _WAIT), len(side))
        return [_WAIT] * min(waits, 1) + side[waits : waits + 1]

    loads = places(f"load {_FLAG} {dialect.coherent_load}")
    if not loads or any(next_to(at, 1) != [_WAIT, dialect.invalidate] for at in loads):
        yield f"each load of a flag needs a wait and then {dialect.invalidate}"
    stores = places(f"store {_FLAG} {dialect.coherent_store}")
    released = [at for at in stores if next_to(at, -1) == [_WAIT, dialect.write_back]]
    overtaken = any(next_to(at, 1)[:1] != [_WAIT] for at in places(dialect.write_back))
    # On gfx90a the store of a flag looks like any other.
    if not released or overtaken or (dialect.coherent_store and released != stores):
        yield f"each store of a flag needs {dialect.write_back} and then a wait"


def registers(operands: str) -> set[str]:
    """From `s[4:5], v1` to s4, s5 and v1."""
    found = re.findall(r"\b([sv])\[?(\d+)(?::(\d+))?", operands)
    return {
        f"{kind}{n}" for kind, low, high in found for n in range(int(low), int(high or low) + 1)
    }


def start_faults(lines: list[str], dialect: Dialect) -> Iterator[str]:
    """Every wavefront must acquire before it follows a pointer from its parameters."""
    loaded: set[str] = set()  # the registers whose values stem from a load
    for line in lines:
        name, _, operands = line.split("//")[0].strip().partition(" ")
        if f"{name} {operands}".strip() == dialect.invalidate:
            return
        result, _, sources = operands.partition(",")
        is_load, is_derived = "_load_" in name, bool(registers(sources) & loaded)
        if "branch" in name or (is_load and is_derived):
            break
        if is_load or is_derived:
            loaded |= registers(result)
        elif name.startswith("s_mov"):
            loaded -= registers(result)
    yield f"it must start with {dialect.invalidate}, for what peers wrote before its launch"


def kernel_faults(name: str, lines: list[str], dialect: Dialect) -> Iterator[str]:
    steps = memory_steps(lines)
    yield from start_faults(lines, dialect)
    if not re.search(_WITHOUT_ROWS, name):
        yield from row_faults(steps, dialect)
    if "SendWeightsKernel" in name:  # which only raises flags
        yield from (fault for fault in flag_faults(steps, dialect) if "store" in fault)
    elif "HostCopyKernel" in name:  # which polls nothing
        yield from flag_faults(steps, dialect)
    # For these, an earlier kernel has met the peers.
    elif not re.search(r"(Collect|RowTransfer|AssignReplicas|AddGradients|Survivors)Kernel", name):
        yield from flag_faults(steps, dialect)
        if not any("s_sleep" in line for line in lines):
            yield "its polls do not sleep"


def register_faults(notes: str) -> Iterator[str]:
    """Scalar registers overflow into the lanes of vector ones, so only those can spill."""
    fields = r"\.name: +(_Z\S+).*?\.vgpr_spill_count: +(\d+).*?\.wavefront_size: +(\d+)"
    kernels = re.findall(fields, notes, re.DOTALL)
    if not kernels:
        yield "the kernels' notes are missing"
    for name, spills, lanes in kernels:
        if spills != "0":
            yield f"{name}: {spills} registers spill to memory"
        if lanes != "64":
            yield f"{name}: its wavefronts have {lanes} lanes"


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _check(objdump: str, code: Path, architecture: str) -> list[str]:
    listing = _output(objdump, "--disassemble", "--demangle", "--no-show-raw-insn", code)
    _, *parts = re.split(r"^[0-9a-f]+ <(.*)>:$", listing, flags=re.MULTILINE)
    kernels = {n: text for n, text in zip(parts[::2], parts[1::2], strict=True) if "kernel<" in n}
    readelf = Path(objdump).with_name(Path(objdump).name.replace("objdump", "readelf"))
    faults = list(register_faults(_output(readelf, "--notes", code)))
    for name, text in kernels.items():
        found = kernel_faults(name, text.splitlines(), DIALECTS[architecture])
        faults += [f"{name}: {fault}" for fault in found]
    print(f"{code.name.split('.')[0]}, {architecture}: {len(kernels)} kernels read")
    return [f"{architecture}: {fault}" for fault in (faults if kernels else ["no kernel found"])]


def main(objdump: str, *objects: str) -> int:
    faults = []
    for path in objects:
        with tempfile.TemporaryDirectory() as folder:
            _output(objdump, "--offloading", shutil.copy(path, folder))  # unpacks beside it
            for architecture in DIALECTS:
                (code,) = Path(folder).glob(f"*{architecture}")
                faults += _check(objdump, code, architecture)
    print(*faults, sep="\n", end="\n" if faults else "", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
