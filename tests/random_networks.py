"""Random descriptions of native networks, of every family."""

import random
from dataclasses import replace

import torch

from subgd_fast.reference import networks as nets

FAMILIES = ["stack", "euler", "lstm"]  # chains


class RandomNetwork:
    """`theta` [tasks, n] and `inputs` [tasks, samples, steps, features] go with `network`."""

    def __init__(self, family, seed, tasks=3, samples=None, steps=None):
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        self.scales, self.draws = [], 0
        features = self.width = self.any_width()
        layers = self.layers(family)

        # Sometimes the last tensors are frozen.
        trained = self.random.choice([len(self.scales), self.random.randint(1, len(self.scales))])
        size, scales = sum(map(len, self.scales[:trained])), torch.cat(self.scales)
        weights = torch.randn(tasks, len(scales)) * scales
        self.network = nets.Network(tuple(layers), size, weights[0, size:].clone())
        self.theta = weights[:, :size].contiguous()
        samples = samples or self.random.choice([1, 2, 5, 8, 9, 17, 33, 70])
        steps = steps or self.random.choice([1, 3] if family == "stack" else [1, 2, 16, 17, 35])
        self.inputs = torch.randn(features, steps, tasks, samples).permute(2, 3, 1, 0)
        self.keys = torch.randint(-(2**63), 2**63 - 1, (tasks,)) if seed % 3 else None

    def layers(self, family):
        if family == "stack":
            return self.stack(self.random.randint(1, 4), dropout=True)
        layers = self.stack(self.random.randint(0, 1))
        recurrent = self.euler if family == "euler" else self.lstm
        layers += [recurrent() for _ in range(self.random.randint(1, 2))]
        if self.random.random() < 0.5:
            layers.append(nets.LastStep(self.width, self.width))
        return layers + self.stack(self.random.randint(0, 2), dropout=True)

    def any_width(self):
        return self.random.choice([1, 2, 3, 4, 5, 7, 8, 13, 20, 37] * 3 + [131])

    def weights(self, rows, columns, optional=False):
        if optional and self.random.random() < 0.25:
            return None
        self.scales.append(torch.full((rows * columns,), 0.3 if optional else columns**-0.5))
        return sum(map(len, self.scales[:-1]))

    def linear(self, outputs):
        inputs, self.width = self.width, outputs
        places = self.weights(outputs, inputs), self.weights(outputs, 1, optional=True)
        return nets.Linear(inputs, outputs, *places)

    def stack(self, depth, dropout=False):
        layers = []
        for _ in range(depth):
            if dropout and self.random.random() < 0.3:
                self.draws += 1
                layers.append(nets.Dropout(self.width, self.width, 0.3, self.draws))
            layers.append(self.linear(self.any_width()))
            for _ in range(self.random.choice([0, 1, 1, 1, 2])):
                name = self.random.choice(list(nets.ACTIVATIONS)[:6])
                layers.append(nets.Activation(self.width, self.width, name))
        return layers

    def euler(self):
        inputs, states = self.width, self.random.randint(1, 5)
        given = states <= inputs and self.random.random() < 0.5
        self.width = inputs if given else inputs + states
        dynamics = (*self.stack(self.random.randint(0, 2)), self.linear(states))
        self.width = self.random.randint(1, states)
        return nets.Euler(inputs, self.width, states, 0.1, given, dynamics)

    def lstm(self):
        inputs, self.width = self.width, self.any_width()
        gates = 4 * self.width
        matrices = self.weights(gates, inputs), self.weights(gates, self.width)
        biases = (self.weights(gates, 1, optional=True) for _ in range(2))
        return nets.Lstm(inputs, self.width, *matrices, *biases)


def _mix(n):
    other, outputs, table = n.width, n.any_width(), []
    branch = n.linear(n.any_width())
    for is_other, width in enumerate([branch.outputs, other]):
        for _ in range(n.random.randint(1, 3)):
            count = n.random.randint(1, min(width, outputs))
            table += [
                *(n.random.randint(0, end - count) for end in (outputs, width)),
                count,
                is_other,
            ]
    n.width = outputs
    return [
        branch,
        nets.Mix(branch.outputs, outputs, (*table,), 0.5, -2, other=2, other_inputs=other),
    ]


def _affine(n):
    places = [n.weights(1, 1, optional=True) for _ in range(2 * n.width)]
    return [nets.Affine(n.width, n.width, tuple(nets.ABSENT if p is None else p for p in places))]


def _grouped(n):
    widened, groups = n.linear(3 * (inputs := n.any_width())), 3
    n.width = inputs
    layer = n.linear(n.any_width())
    n.width *= groups
    return [widened, replace(layer, inputs=groups * inputs, outputs=n.width, groups=groups)]


def _normalize(n):
    groups = n.random.randint(1, 3)
    widened = n.linear(groups * (3 + n.any_width()))
    return [widened, nets.Normalize(n.width, n.width, groups, 0.1, n.random.random() < 0.5)]


def _embedding(n):
    n.width = 2 * (size := n.any_width())
    return [nets.Embedding(2, n.width, n.weights(3, size), 3, n.random.choice([None, 1]))]


def _gru(n):
    driven = n.linear(3 * (width := n.any_width()))
    n.width, places = width, (n.weights(3 * width, width), n.weights(3 * width, 1, optional=True))
    return [driven, nets.Gru(3 * width, width, *places)]


def _runge_kutta(n):
    layer = n.euler()
    outputs, n.width = n.width, layer.states
    dynamics = (*layer.dynamics, *OPS["multiply"](n), nets.Activation(n.width, n.width, "tanh"))
    n.width = outputs
    return [replace(layer, dynamics=dynamics, stages=4)]


def _activation(name, parameter=1.0):
    return lambda n: [nets.Activation(n.width, n.width, name, parameter)]


# The table of ops: each row makes layers for the width so far.
OPS = {
    "linear": _grouped,
    "mix": _mix,
    "multiply": lambda n: [
        n.linear(n.width),
        nets.Multiply(n.width, n.width, other=2, other_inputs=n.width),
    ],
    "affine": _affine,
    "normalize": _normalize,
    "embedding": _embedding,
    "elu": _activation("elu", 0.7),
    "leaky_relu": _activation("leaky_relu", 0.2),
    "softplus": _activation("softplus", 2.0),
    "exp": _activation("exp"),
    "gru": _gru,
    "runge_kutta": _runge_kutta,
    "mean_step": lambda n: [n.lstm(), nets.MeanStep(n.width, n.width)],
}


class AroundAnOp(RandomNetwork):
    """The op between other layers, whose output may also go around it."""

    def __init__(self, op, seed, tasks=3, samples=None, steps=None):
        super().__init__(op, seed, tasks, samples, steps or (1, 3, 18)[seed % 3])
        if op == "embedding":
            self.inputs = torch.randint(3, (*self.inputs.shape[:3], 2)).float()

    def any_width(self):
        return self.random.choice([1, 2, 3, 5, 8, 13, 20])

    def layers(self, op):
        before = self.stack(self.random.randint(0, 1)) if op != "embedding" else []
        if op != "embedding" and self.random.random() < 0.3:
            before.append(self.lstm())
        width, own = self.width, OPS[op](self)
        if op not in ("embedding", "mean_step") and self.random.random() < 0.5:
            table, total = (0, 0, self.width, 0, self.width, 0, width, 1), self.width + width
            own.append(nets.Mix(self.width, total, table, other=len(own) + 1, other_inputs=width))
            self.width = total
        return [*before, *own, *self.stack(1, dropout=True)]
