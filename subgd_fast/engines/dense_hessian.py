"""Hessian products of a plain regression network, written out (Pearlmutter, 1994).

On a small network, differentiating twice spends its time on bookkeeping, at every iteration of
MAML. Here each value x of backpropagation comes with dx, its derivative along the given vector.
"""

import torch
from torch import Tensor

from ..reference.losses import Loss
from ..reference.networks import Activation, Layer, Linear, Network


def has_dense_hessian(network: Network, loss: Loss) -> bool:
    """Linear layers, ReLU and tanh under a squared loss, with no weight frozen."""
    return (
        loss.kind == "squared"
        and not loss.weighted
        and network.is_chain
        and not network.frozen.numel()
        and isinstance(network.layers[0], Linear)
        and all(map(_is_known, network.layers))
    )


def _is_known(layer: Layer) -> bool:
    if isinstance(layer, Activation):
        return layer.name in ("relu", "tanh")
    return isinstance(layer, Linear) and layer.groups == 1


def _weight(flat: Tensor, layer: Linear) -> Tensor:
    return flat.narrow(1, layer.weight, layer.outputs * layer.inputs).unflatten(
        1, (layer.outputs, layer.inputs)
    )


def _affine(x: Tensor, W: Tensor, flat: Tensor, layer: Linear) -> Tensor:
    if layer.bias is None:
        return torch.bmm(x, W.mT)
    return torch.baddbmm(flat.narrow(1, layer.bias, layer.outputs).unsqueeze(1), x, W.mT)


@torch.no_grad()
def dense_hessian_products(
    network: Network, loss: Loss, theta: Tensor, inputs: Tensor, targets: Tensor, vectors: Tensor
) -> Tensor:
    """Each task's Hessian times its row of `vectors`, where `has_dense_hessian`."""
    layers = network.layers
    first, x = layers[0], inputs.reshape(len(theta), -1, layers[0].inputs)
    dx = x  # it stands for zeros, which the first layer skips
    kept: list[tuple[Tensor, ...]] = []
    for layer in layers:
        if isinstance(layer, Linear):
            W, dW = _weight(theta, layer), _weight(vectors, layer)
            kept.append((x, dx, W, dW))
            x, dy = _affine(x, W, theta, layer), _affine(x, dW, vectors, layer)
            dx = dy if layer is first else dy.baddbmm_(dx, W.mT)
        elif isinstance(layer, Activation) and layer.name == "relu":
            x = x.relu()
            kept.append((slope := x.sign(),))
            dx = dx * slope
        else:
            x = x.tanh()
            dx = dx * (slope := 1 - x * x)
            kept.append((slope, -2 * x * dx))

    scale = 2 * loss.scale / x[0].numel()
    g, dg = (x - targets.reshape(x.shape)) * scale, dx * scale
    products = torch.zeros_like(theta)
    for layer, values in zip(reversed(layers), reversed(kept), strict=True):
        if isinstance(layer, Linear):  # it adds to `products`, because layers may share weights
            x, dx, W, dW = values
            block = torch.bmm(dg.mT, x)
            if layer.bias is not None:
                products.narrow(1, layer.bias, layer.outputs).add_(dg.sum(dim=1))
            if layer is not first:
                block.baddbmm_(g.mT, dx)
                g, dg = torch.bmm(g, W), torch.bmm(dg, W).baddbmm_(g, dW)
            _weight(products, layer).add_(block)
        else:
            slope, *dslope = values  # ReLU's slope is constant
            g, dg = g * slope, (dg * slope).addcmul_(g, *dslope) if dslope else dg * slope
    return products
