"""Compiles the launches that the library makes, for one architecture, and prints what came of it.

    python -m tests.compile_triton 90 [--every] [NAME ...]

It needs no GPU, but a process without TRITON_INTERPRET. It takes each kernel in a storage type or
two, or with --every in all types and layouts. Names choose among the kernels.
"""

import argparse
import json
import re
import tempfile
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from subgd_fast.backends.basis import STORAGE_TYPES, Tiles
from subgd_fast.backends.interface import Differences, Slot
from subgd_fast.backends.triton import TritonBackend

from .machine_code import kernels_in, occupancy, vector_share

_POINTERS = {
    **{torch.float32: "*fp32", torch.float64: "*fp64", torch.float16: "*fp16"},
    **{torch.bfloat16: "*bf16", torch.int8: "*i8", torch.int64: "*i64"},
}
F32, BF16, F16, INT8 = STORAGE_TYPES.values()
_LAYOUTS = {"aligned": (32, 1), "ragged": (33, 1), "strided": (32, 2)}  # a side, and a step


def plan_for(backend, storage, size):
    basis = Tiles.from_dense(torch.zeros(size, 3), storage)
    return backend.plan(basis, torch.ones(3), [Slot("theta", (size,))])


def step(backend, side, stride, storage):
    plan, theta = plan_for(backend, storage, side), torch.zeros(side * stride)[::stride]
    plan.project([theta])
    plan.back_project(torch.zeros(1, 3), [theta], [None])


def fleet(backend, side, _, storage):
    rates, (grads, theta) = torch.ones(2), torch.zeros(2, 2, side)
    plan_for(backend, storage, side).fleet_subgd_step(rates, grads, theta, torch.zeros(2, 3))


def adam(backend, side, _):
    backend.fleet_adam_step(torch.ones(2), *torch.zeros(4, 2, side), 1, 0.9, 0.99, 1e-3)


def svd(backend, side, _):
    backend.fleet_svd(torch.ones(2, 3, side).double())


def products(backend, side, _, dtype):
    block, square = Differences(torch.zeros(4, side).to(dtype), torch.zeros(side)), torch.eye(4)
    for op in (backend.gram, backend.combine, backend.sketch):
        op(block, square.double())


def factored_project(backend, side, stride, storage, dtype):
    factor, G = torch.zeros(3, side, dtype=storage), torch.zeros(side, side * stride, dtype=dtype)
    backend.factored_project(factor, factor, G[:, ::stride])


def factored_back_project(backend, side, stride, storage, dtype):
    factor, W = torch.zeros(3, side, dtype=storage), torch.zeros(side, side * stride, dtype=dtype)
    backend.factored_back_project(
        factor, factor, torch.zeros(3), W[:, ::stride], torch.zeros(side * side)
    )


_DENSE, _MATRIX_TYPES = ("aligned", "ragged"), (F32, BF16, F16, torch.float64)
EVERY = [
    *product([step], ["aligned", "strided"], STORAGE_TYPES.values()),
    *product([fleet], _DENSE, STORAGE_TYPES.values()),
    *product([adam, svd], _DENSE),
    *product([products], _DENSE, _MATRIX_TYPES[:3]),
    *product(
        [factored_project, factored_back_project], _LAYOUTS, STORAGE_TYPES.values(), _MATRIX_TYPES
    ),
]
SOME = [
    *((step, "aligned", storage) for storage in (F32, INT8)),
    (fleet, "aligned", F32),
    (fleet, "ragged", INT8),
    (adam, "aligned"),
    (svd, "aligned"),
    (products, "aligned", BF16),
    (factored_project, "aligned", BF16, BF16),
    (factored_back_project, "aligned", INT8, BF16),
]


def launches(choices):
    """Each distinct kernel, signature, constants, multiples of 16 and options, caught in place of
    its launch, with the layout of its tensors."""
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
        key = kernel.__name__, *signature.values(), *constants.values(), *multiples
        caught.setdefault(key, (kernel, signature, constants, multiples, options, layout))

    triton.JITFunction.run, backend = catch, TritonBackend()
    for launch, layout, *types in choices:
        launch(backend, *_LAYOUTS[layout], *types)
    return caught.values()


def report(architecture, kernel, signature, constants, multiples, options, layout):
    aligned = {(i,): [["tt.divisibility", 16]] for i in multiples}
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        (code,) = kernels_in(file.name, architecture).values()
    ptx, shared = compiled.asm["ptx"], compiled.metadata.shared
    return {
        "kernel": kernel.__name__,
        "types": " ".join(dict.fromkeys(t[1:] for t in signature.values() if t[0] == "*")),
        "layout": layout,
        "registers": code["registers"],
        "stack": code["stack"],
        "shared": shared,
        "occupancy": occupancy(architecture, options["num_warps"], code["registers"], shared),
        "vector share": round(vector_share(code["loops"], least=8), 2),
        "tensor cores": bool(re.search(r"mma\S*\.b?f(16|64)", ptx)),
        "tf32": bool(re.search(r"\.tf32", ptx)),
        "float atomics": bool(re.search(r"\b(atom|red)\.\S*\.f(32|64)", ptx)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("architecture", type=int)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--every", action="store_true")
    args = parser.parse_intermixed_args()
    for each in launches(EVERY if args.every else SOME):
        if not args.names or each[0].__name__.removesuffix("_kernel") in args.names:
            print(json.dumps(report(args.architecture, *each)), flush=True)
