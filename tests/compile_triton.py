"""Compiles the launches that the library makes, for one architecture, and prints what came of it.

    python -m tests.compile_triton 90

It needs no GPU, but a process without TRITON_INTERPRET. Of the 96 launches of the factored ops it
takes four, unless --every-factored follows.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from subgd_fast.backends import self_checks
from subgd_fast.backends.basis import STORAGE_TYPES
from subgd_fast.backends.interface import Differences
from subgd_fast.backends.triton import TritonBackend

_POINTERS = {
    **{torch.float32: "*fp32", torch.float64: "*fp64", torch.float16: "*fp16"},
    **{torch.bfloat16: "*bf16", torch.int8: "*i8", torch.int64: "*i64"},
}


_MATRIX_TYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
_LAYOUTS = {"aligned": (32, 1), "ragged": (33, 1), "strided": (32, 2)}  # a side, and a step
EVERY_FACTORED = list(
    product(("project", "back_project"), STORAGE_TYPES.values(), _MATRIX_TYPES, _LAYOUTS)
)
SOME_FACTORED = [
    ("project", torch.bfloat16, torch.bfloat16, "aligned"),
    ("project", torch.float32, torch.float32, "aligned"),
    ("back_project", torch.int8, torch.bfloat16, "aligned"),
    ("back_project", torch.float16, torch.float16, "ragged"),
]


def launch_factored(backend, op, storage, dtype, layout):
    side, step = _LAYOUTS[layout]
    factor = torch.zeros(3, side, dtype=storage)
    W = torch.zeros(side, side * step, dtype=dtype)[:, ::step]
    if op == "project":
        backend.factored_project(factor, factor, W)
    else:
        backend.factored_back_project(factor, factor, torch.zeros(3), W, torch.zeros(side * side))


def launches(factored):
    """Each distinct kernel, signature, constants, multiples of 16 and options, caught in place of
    its launch."""
    caught = {}

    def catch(kernel, *args, grid, warmup, **options):
        signature, constants, multiples = {}, {}, []
        for param, value in zip(kernel.params, args, strict=True):
            if param.is_constexpr:
                signature[param.name], constants[param.name] = "constexpr", value
            elif isinstance(value, torch.Tensor):
                signature[param.name] = _POINTERS[value.dtype]
                multiples.append(param.num)  # torch's allocations are aligned
            else:
                assert param.annotation_type, f"{param.name} would be typed by its value"
                signature[param.name] = param.annotation_type
                if isinstance(value, int) and value % 16 == 0 and not param.do_not_specialize:
                    multiples.append(param.num)
        key = kernel.__name__, *signature.values()
        if kernel.__name__.startswith("factored"):
            key += *constants.values(), *multiples
        caught[key] = kernel, signature, constants, multiples, options

    triton.JITFunction.run = catch
    backend, draw = TritonBackend(), self_checks._Numbers(torch.device("cpu"))
    for storage in STORAGE_TYPES.values():
        self_checks.OptimizerSteps(storage)._run(backend, draw)
        self_checks.FleetSteps(storage)._run(backend, draw)
        if storage != torch.int8:
            block, square = Differences(draw(4, 9).to(storage), draw(9)), draw(4, 4).double()
            for op in (backend.gram, backend.combine, backend.sketch):
                op(block, square)
    for choice in factored:
        launch_factored(backend, *choice)
    return caught.values()


def stack_bytes(cubin):
    """What a thread keeps in local memory, such as the registers that it spills."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def main(architecture, factored):
    rows = []
    for kernel, signature, constants, multiples, options in launches(factored):
        aligned = {(i,): [["tt.divisibility", 16]] for i in multiples}
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        ptx, names = compiled.asm["ptx"], [kernel.arg_names[i] for i in multiples]
        rows.append(
            {
                "kernel": kernel.__name__,
                "storage": next(iter(signature.values())),
                "shared": compiled.metadata.shared,
                "tf32": bool(re.search(r"\.tf32", ptx)),
                "tensor cores": bool(re.search(r"mma\S*\.b?f16", ptx)),
                "aligned tiles": constants.get("DENSE_ROWS", False) and "columns" in names,
                "scalar loads": bool(re.search(r"ld\.global\.b(8|16|32|64)\b", ptx)),
                "stack": stack_bytes(compiled.asm["cubin"]),
                "float atomics": bool(re.search(r"\b(atom|red)\.\S*\.f(32|64)", ptx)),
            }
        )
    print(json.dumps(rows))


if __name__ == "__main__":
    main(int(sys.argv[1]), EVERY_FACTORED if "--every-factored" in sys.argv else SOME_FACTORED)
