"""How a strided tensor's values lie in memory."""

from torch import Tensor


def merged_axes(tensor: Tensor) -> list[tuple[int, int]]:
    """Returns each axis's length and stride, innermost first, with adjoining axes merged.

    A contiguous tensor has one axis. The result is the same for views that take the same steps
    through memory, whatever their shapes.
    """
    axes: list[tuple[int, int]] = []
    for length, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = axes[-1][0] * length, axes[-1][1]
        elif length != 1:
            axes.append((length, stride))
    return axes or [(1, 1)]


def may_overlap_itself(tensor: Tensor) -> bool:
    """True unless each axis steps past everything that the axes of smaller stride reach."""
    if tensor.is_contiguous():
        return False
    reach = 0
    for length, stride in sorted(merged_axes(tensor), key=lambda axis: axis[1]):
        if stride <= reach:
            return True
        reach += (length - 1) * stride
    return False
