"""What a GPU's machine code shows of a kernel: its registers, and the loads in its loops."""

import os
import re
import subprocess
from pathlib import Path

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d\s+)?(\S+)([^;]*);")
_LOAD_BYTES = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}
_REGISTERS, _MOST_WARPS = 1 << 16, 64
_SHARED_BYTES = {80: 164 << 10, 90: 228 << 10}


def _dump(*arguments):
    program = Path(triton.knobs.nvidia.cuobjdump.path)
    beside = {**os.environ, "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        [program, *arguments], capture_output=True, text=True, env=beside, check=True
    )
    return done.stdout


def kernels_in(file, architecture, named="_kernel"):
    """By name: registers, the bytes that a thread keeps in local memory, and `inner_loads`."""
    chosen = ["-arch", f"sm_{architecture}"] * str(file).endswith(".so")
    usage = re.findall(
        r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", _dump("-res-usage", *chosen, file)
    )
    found = {}
    for name, registers, stack in usage:
        if named in name:
            loops = inner_loads(_dump("-sass", "-fun", name, *chosen, file))
            found[name] = {"registers": int(registers), "stack": int(stack), "loops": loops}
    return found


def inner_loads(sass):
    """For each innermost loop that reads global memory, the bytes of each of its loads. A kernel
    without such a loop counts as one."""
    code = [(int(at, 16), op, operands) for at, op, operands in _INSTRUCTION.findall(sass)]
    loads = {
        at: next((_LOAD_BYTES[part] for part in op.split(".") if part in _LOAD_BYTES), 4)
        for at, op, _ in code
        if op.split(".")[0] in ("LDG", "LDGSTS")
    }
    jumps = [(int(to.split()[-1], 16), at) for at, op, to in code if op == "BRA"]
    bodies = {frozenset(at for at in loads if start <= at <= end) for start, end in jumps}
    bodies = bodies - {frozenset()} or {frozenset(loads)}
    inner = [body for body in bodies if not any(other < body for other in bodies)]
    return [[loads[at] for at in body] for body in inner]


def vector_share(loops, least=16):
    """Of the bytes in the loop that loads the most as vectors of at least so many bytes."""
    sums = [(sum(size for size in loop if size >= least), sum(loop)) for loop in loops]
    in_vectors, total = max(sums, default=(0, 1))
    return in_vectors / total


def occupancy(architecture, warps, registers, shared):
    """The share of a processor's warps that such blocks can fill."""
    by_registers = _REGISTERS // (32 * -(-registers // 8) * 8) // 4 * 4 // warps
    by_memory = _SHARED_BYTES[architecture] // (shared + 1024)
    return min(by_registers, by_memory, 32, _MOST_WARPS // warps) * warps / _MOST_WARPS
