"""Products to float32 accuracy from 16-bit ones. TF32 would not give that."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three bfloat16 that add up to x exactly."""
    high = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    middle = ((x - high).to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    if INTERPRETED:  # whose bfloat16 products are wrong; in float32 these are the same
        return high, middle, x - high - middle
    else:
        return high.to(tl.bfloat16), middle.to(tl.bfloat16), (x - high - middle).to(tl.bfloat16)


@triton.jit
def _whole(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """x as one operand of a 16-bit type that holds it exactly."""
    if INTERPRETED:  # whose bfloat16 products are wrong
        return x.to(tl.float32)
    else:
        return x.to(dtype)


@triton.jit
def exact_dot(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x @ y to float32 accuracy, in as few 16-bit products as the types allow. The smallest terms
    come first."""
    x_is_whole: tl.constexpr = x.dtype == tl.bfloat16
    y_is_whole: tl.constexpr = y.dtype == tl.bfloat16 or y.dtype == tl.int8
    if x.dtype == tl.float16 and (y.dtype == tl.float16 or y.dtype == tl.int8):
        product = tl.dot(_whole(x, tl.float16), _whole(y, tl.float16))
    elif x_is_whole and y_is_whole:
        product = tl.dot(_whole(x, tl.bfloat16), _whole(y, tl.bfloat16))
    else:
        x0, x1, x2 = _split(x.to(tl.float32))
        y0, y1, y2 = _split(y.to(tl.float32))
        if x_is_whole:
            x0 = _whole(x, tl.bfloat16)
        if y_is_whole:
            y0 = _whole(y, tl.bfloat16)
        product = tl.zeros((x.shape[0], y.shape[1]), tl.float32)
        if x.dtype.primitive_bitwidth > 16:  # a float16 fits in two parts
            product = tl.dot(x2, y0, product)
        if y.dtype == tl.float32:
            product = tl.dot(x0, y2, product)
        if not x_is_whole and not y_is_whole:
            product = tl.dot(x1, y1, product)
        if not y_is_whole:
            product = tl.dot(x0, y1, product)
        if not x_is_whole:
            product = tl.dot(x1, y0, product)
        product = tl.dot(x0, y0, product)
    return product
