"""Times the launch shapes of the Triton kernels, and prints the table for kernels/triton/shapes.py.

    python -m benchmarks.sweep [--rehearse] [WORD ...]

Each entry moves to its best neighbour, a shape with one number doubled or halved, until none gains
2%. A shape counts only if its answers are right. Words choose the entries that have one of them.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from subgd_fast.triton.shapes import SHAPES, Shape

from .cases import Form, case
from .gpu import form_and_device, parser_for, setting_for
from .gpu_cases import shrunk
from .harness.case import Case
from .harness.race import OURS, Race
from .harness.timing import seconds_in_a_graph, seconds_per_call

_GAIN, _MOST_MOVES = 1.02, 3
_MATRIX = {"m": 4096, "k": 4096, "R": 256}
_FLEETS = {"T": 10_000, "n": 1761, "r": 16}, {"T": 256, "n": 1 << 19, "r": 32}
_BLOCKS = {"T": 32, "n": 1 << 22}, {"T": 2048, "n": 1 << 16}

_on = partial(case, backend="triton")
# What each entry is timed on. Several cases count by their geometric mean.
CASES: dict[str, list[Case]] = {
    **{
        f"step, {key}": [
            _on("subgd_step", n=1 << 23, r=32, storage=storage, strided=key == "strided")
        ]
        for key, storage in ((4, "float32"), (2, "bfloat16"), (1, "int8"), ("strided", "bfloat16"))
    },
    "fleet_project": [replace(_on("ops.fleet_subgd_step"), sizes=sizes) for sizes in _FLEETS],
    "fleet_back_project": [replace(_on("ops.fleet_subgd_step"), sizes=sizes) for sizes in _FLEETS],
    "fleet_adam": [_on("ops.fleet_adam_step", T=10_000, n=1761)],
    "fleet_svd": [_on("ops.fleet_svd", T=1000, m=m, k=m) for m in (10, 64)],
    "gram": [replace(_on("ops.gram"), sizes=sizes) for sizes in _BLOCKS],
    "combine": [replace(_on("ops.combine"), sizes=sizes | {"r": 32}) for sizes in _BLOCKS],
    "combine, float32": [_on("ops.sketch", T=2048, n=1 << 16, r=48)],
    "sketch": [_on("ops.sketch", T=2048, n=1 << 16, r=48)],
    "factored_project, 16 bits": [
        replace(_on("ops.factored_project"), sizes={**_MATRIX, "dtype": "bfloat16"})
    ],
    "factored_project": [replace(_on("ops.factored_project"), sizes=_MATRIX)],
    "factored_back_project": [
        replace(_on("ops.factored_back_project"), sizes={**_MATRIX, "dtype": dtype})
        for dtype in ("float32", "bfloat16")
    ],
}


def neighbours(name: str, shape: Shape) -> Iterator[Shape]:
    least = 1 if name.startswith("step") else 16  # tl.dot takes no smaller tile
    most = 64 if name == "fleet_project" else 4096  # a tile of the basis has 64 rows
    for factor in (2, 0.5):
        for place, size in enumerate(shape.tile):
            if least <= (new := int(size * factor)) <= (most if place == 2 else 4096):
                yield shape._replace(tile=(*shape.tile[:place], new, *shape.tile[place + 1 :]))
        if 1 <= shape.warps * factor <= 16:
            yield shape._replace(warps=int(shape.warps * factor))
    if not name.startswith("step"):
        yield from (shape._replace(stages=n) for n in (shape.stages + 1, shape.stages - 1) if n)


def seconds_of(prepare: Callable[[], Race], device: torch.device) -> float:
    """On the device alone. The race is made anew, since a first run's answer is checked."""
    torch.manual_seed(0)
    race = prepare()
    ours, truth = race.contenders[OURS], race.truth
    if isinstance(truth, str):
        truth = race.contenders[truth].answer(race.contenders[truth].run())
    if not (error := race.error(ours.answer(ours.run()), truth)) <= ours.tolerance:
        raise ArithmeticError(f"its error is {error:.3g}")
    return (
        seconds_per_call(ours.run) if device.type == "cpu" else seconds_in_a_graph(ours.run, device)
    )


def best_shape(
    name: str, cases: Sequence[Case], form: Form, device: torch.device, moves: int
) -> Shape:
    times: dict[Shape, float] = {}

    def timed(shape: Shape) -> float:
        if shape not in times:
            SHAPES[name] = shape
            try:
                with tempfile.TemporaryDirectory() as folder:
                    races = (
                        partial(
                            each.function, setting_for(each, form, device, folder), **each.sizes
                        )
                        for each in cases
                    )
                    times[shape] = statistics.geometric_mean(seconds_of(r, device) for r in races)
                print(f"{name}: {shape} takes {1e6 * times[shape]:.1f} µs", file=sys.stderr)
            except Exception as error:
                if not times:  # the table's own shape must work
                    raise
                times[shape] = torch.inf  # such as one that needs too much shared memory
                print(f"{name}: {shape} FAILED: {str(error)[-300:]}", file=sys.stderr)
        return times[shape]

    timed(best := SHAPES[name])
    for _ in range(moves):
        rival = min(neighbours(name, best), key=timed)
        if _GAIN * timed(rival) >= timed(best):
            break
        best = rival
    return best


def main() -> None:
    args = parser_for(__doc__).parse_args()
    form, device = form_and_device(args.rehearse)
    print("SHAPES = {")
    for name in SHAPES:  # each line at once, since a run may be cut short
        if not args.words or any(word in name for word in args.words):
            cases = [shrunk(CASES[name][0])] if args.rehearse else CASES[name]
            SHAPES[name] = best_shape(
                name, cases, form, device, 1 if args.rehearse else _MOST_MOVES
            )
        print(f'    "{name}": Shape{tuple(SHAPES[name])},', flush=True)
    print("}")


if __name__ == "__main__":
    main()
