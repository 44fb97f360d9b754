"""Compiles every launch that the library makes, for one architecture, and prints what came of it.

    python -m tests.compile_triton 90

It needs no GPU, but a process without TRITON_INTERPRET.
"""

import json
import re
import sys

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


def launches():
    """Each distinct kernel, signature, constants and options, caught in place of its launch."""
    caught = {}

    def catch(kernel, *args, grid, warmup, **options):
        signature, constants = {}, {}
        for param, value in zip(kernel.params, args, strict=True):
            if param.is_constexpr:
                signature[param.name], constants[param.name] = "constexpr", value
            elif isinstance(value, torch.Tensor):
                signature[param.name] = _POINTERS[value.dtype]
            else:
                assert param.annotation_type, f"{param.name} would be typed by its value"
                signature[param.name] = param.annotation_type
        caught[kernel.__name__, tuple(signature.values())] = kernel, signature, constants, options

    triton.JITFunction.run = catch
    backend, draw = TritonBackend(), self_checks._Numbers(torch.device("cpu"))
    for storage in STORAGE_TYPES.values():
        self_checks.OptimizerSteps(storage)._run(backend, draw)
        self_checks.FleetSteps(storage)._run(backend, draw)
        if storage != torch.int8:
            block, square = Differences(draw(4, 9).to(storage), draw(9)), draw(4, 4).double()
            for op in (backend.gram, backend.combine, backend.sketch):
                op(block, square)
    return caught.values()


def main(architecture):
    rows = []
    for kernel, signature, constants, options in launches():
        # torch's allocations are aligned, and Triton specializes on that.
        aligned = {
            (i,): [["tt.divisibility", 16]] for i, t in enumerate(signature.values()) if "*" in t
        }
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        ptx = compiled.asm["ptx"]
        rows.append(
            {
                "kernel": kernel.__name__,
                "storage": next(iter(signature.values())),
                "shared": compiled.metadata.shared,
                "tf32": bool(re.search(r"\.tf32", ptx)),
                "tensor cores": bool(re.search(r"mma\S*\.bf16", ptx)),
                "float atomics": bool(re.search(r"\b(atom|red)\.\S*\.f(32|64)", ptx)),
            }
        )
    print(json.dumps(rows))


if __name__ == "__main__":
    main(int(sys.argv[1]))
