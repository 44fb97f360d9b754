"""The launch shapes. `python -m benchmarks.sweep` times their alternatives, and prints this table.

These were chosen by their compiled code alone, and have not been timed.
"""

from typing import NamedTuple


class Shape(NamedTuple):
    tile: tuple[int, ...]
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


# Each kernel's last arguments name the numbers of its tile. A step's are its directions, and the
# programs that share a processor's registers. Its key has the bytes of a stored value, unless a
# tensor is strided.
SHAPES = {
    "step, 4": Shape((8, 4), 4, 1),
    "step, 2": Shape((8, 4), 4, 1),
    "step, 1": Shape((4, 4), 4, 1),
    "step, strided": Shape((4, 3), 4, 1),
    "fleet_project": Shape((64, 16, 32), 4, 1),
    "fleet_back_project": Shape((16, 16), 4, 1),
    "fleet_adam": Shape((1024,), 4, 1),
    "fleet_svd": Shape((16, 32), 4, 1),
    "gram": Shape((32, 32), 4, 2),
    "combine": Shape((16, 64, 32), 8, 2),
    "combine, float32": Shape((16, 64, 32), 8, 2),
    "sketch": Shape((64, 16, 32), 4, 2),
    "factored_project, 16 bits": Shape((128, 64, 64), 8, 3),
    "factored_project": Shape((128, 16, 64), 8, 3),
    "factored_back_project": Shape((128, 64, 32), 8, 3),
}
