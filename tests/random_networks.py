"""Random descriptions of native networks, of every family."""

import random

import torch

from subgd_fast.reference import networks as nets

FAMILIES = ["stack", "euler", "lstm"]


class RandomNetwork:
    """`theta` [tasks, n] and `inputs` [tasks, samples, steps, features] go with `network`."""

    def __init__(self, family, seed, tasks=3, samples=None, steps=None):
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        self.scales, self.draws = [], 0
        features = self.width = self.any_width()
        layers = self.stack(self.random.randint(0, 1) if family != "stack" else 0)
        if family == "stack":
            layers += self.stack(self.random.randint(1, 4), dropout=True)
        else:
            recurrent = self.euler if family == "euler" else self.lstm
            layers += [recurrent() for _ in range(self.random.randint(1, 2))]
            if self.random.random() < 0.5:
                layers.append(nets.LastStep(self.width, self.width))
            layers += self.stack(self.random.randint(0, 2), dropout=True)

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
                name = self.random.choice(list(nets.ACTIVATIONS))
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
