"""The graph of layers that a tracer builds, and the list in which a back end takes it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import count
from typing import NamedTuple

import numpy as np

from ...reference.networks import Dropout, EndOfSteps, LastStep, Layer, Mix, Recurrent

NOTHING = -1  # in place of a feature: zero
_serial_numbers = count()


class Steps(Enum):
    EVERY = "has a value at each step"
    SAME = "has the same value at each step"
    ENDED = "has one value, after the steps"


@dataclass(eq=False)
class Node:
    """Values [samples, steps, width]. The input has no layer."""

    layer: Layer | None
    operands: tuple["Node", ...]
    width: int
    steps: Steps
    picks: tuple["Term", ...] = ()  # if it only gathers features, from where
    last: "Node | None" = None  # its last step, once that was asked for
    serial: int = field(default_factory=lambda: next(_serial_numbers))


class Term(NamedTuple):
    """Output i gains `scale` times the sum of the node's features[:, i]."""

    node: Node
    features: np.ndarray
    scale: float = 1.0


def applied(layer: Layer, *operands: Node) -> Node:
    """Operands that have ended may meet those that are the same at each step, but no others."""
    kinds = {operand.steps for operand in operands}
    if isinstance(layer, EndOfSteps):
        return Node(layer, operands, layer.outputs, Steps.ENDED)
    if Steps.ENDED in kinds:
        return Node(layer, tuple(map(last_step, operands)), layer.outputs, Steps.ENDED)
    return Node(layer, operands, layer.outputs, Steps.EVERY if Steps.EVERY in kinds else Steps.SAME)


def last_step(node: Node) -> Node:
    """The node at its last step, taken so early that no layer works on steps that are dropped."""
    if node.steps is not Steps.ENDED and node.last is None:
        if node.layer is None or isinstance(node.layer, Recurrent):
            node.last = applied(LastStep(node.width, node.width), node)
        else:
            node.last = applied(node.layer, *map(last_step, node.operands))
    return node.last or node


def gathered(node: Node, features: np.ndarray) -> Node:
    return summed([Term(node, features[None])])


def summed(terms: Sequence[Term]) -> Node:
    first, *others = map(_from_its_origin, terms)
    width = first.features.shape[1]
    whole = np.arange(width)[None]
    keeps_width = not others and first.scale == 1 and first.node.width == width
    if keeps_width and np.array_equal(first.features, whole):
        return first.node
    node = _mixed([first, *others[:1]])
    for term in others[1:]:
        node = _mixed([Term(node, whole), term])
    sources = np.concatenate([term.features for term in (first, *others)]) != NOTHING
    if all(term.scale == 1 for term in terms) and sources.sum(axis=0).max() <= 1:
        node.picks = tuple(t._replace(features=t.features.max(axis=0)) for t in (first, *others))
    return node


def input_columns(node: Node, features: np.ndarray) -> np.ndarray | None:
    """Which features of the network's input these are, if they are nothing else."""
    while len(node.picks) == 1:
        node, features = node.picks[0].node, node.picks[0].features[features[features != NOTHING]]
    return features[features != NOTHING] if node.layer is None else None


def _from_its_origin(term: Term) -> Term:
    """The term, read from before a concatenation or a padding if it takes only one part of it."""
    if not term.node.picks:
        return term
    present = term.features != NOTHING
    earlier = [
        Term(pick.node, np.where(present, pick.features[term.features], NOTHING), term.scale)
        for pick in term.node.picks
    ]
    used = [each for each in earlier if (each.features != NOTHING).any()]
    return used[0] if len(used) == 1 and used[0].node.steps is term.node.steps else term


def _mixed(terms: list[Term]) -> Node:
    runs = []
    for is_other, term in enumerate(terms):
        summand, to = (term.features != NOTHING).nonzero()
        sources = term.features[summand, to]
        breaks = (np.diff(to, prepend=-2) != 1) | (np.diff(sources, prepend=-2) != 1)
        counts = np.diff(starts := breaks.nonzero()[0], append=len(to))
        runs.append(np.stack([to[starts], sources[starts], counts, 0 * counts + is_other], axis=1))
    table, first = tuple(np.concatenate(runs).ravel().tolist()), terms[0]
    layer = Mix(first.node.width, first.features.shape[1], table, *(term.scale for term in terms))
    return applied(layer, *(term.node for term in terms))


def layers_of(output: Node) -> tuple[Layer, ...]:
    """The layers that `output` needs, in the order in which they were made."""
    needed, pending = {output}, [output]
    while pending:
        pending += (new := set(pending.pop().operands) - needed)
        needed |= new
    places = {node: i for i, node in enumerate(sorted(needed, key=lambda node: node.serial))}
    layers = []
    for node, place in places.items():
        if node.layer is not None:
            source, *other = (place - places[operand] for operand in node.operands)
            layer = (
                node.layer if source == node.layer.source else replace(node.layer, source=source)
            )
            if other:
                layer = replace(layer, other=other[0], other_inputs=node.operands[1].width)
            layers.append(layer)
    return tuple(layers)


def without(kind: type[Layer], layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """Whatever read a layer of this kind reads its operand instead."""
    if not any(isinstance(layer, kind) for layer in layers):
        return tuple(layers)
    nodes = [Node(None, (), layers[0].inputs, Steps.EVERY)]
    for layer in layers:
        operands = tuple(nodes[-back] for back in (layer.source, layer.other) if back)
        new = Node(layer, operands, layer.outputs, Steps.EVERY)
        nodes.append(operands[0] if isinstance(layer, kind) else new)
    return layers_of(nodes[-1])


def at_one_step(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """The same network on sequences whose last step is every step."""
    return tuple(
        replace(layer, every_step=True) if isinstance(layer, Dropout) else layer
        for layer in without(EndOfSteps, layers)
    )
