"""`Preconditioned` around optimizers that remember weights, or move them outside step()."""

import copy

import pytest
import torch
from torch.nn.functional import mse_loss
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import subgd_fast as sg

from ..helpers import mlp, random_space, regression_tasks


class Walking(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.3})
        self.params = self.param_groups[0]["params"]


class DualAveraging(Walking):
    """Sets the weights from their first values and the sum of the gradients."""

    def step(self, closure=None):
        for p in self.params:
            state = self.state[p]
            total = state["sum"] = state.get("sum", 0) + p.grad
            p.data.copy_(state.setdefault("start", p.detach().clone()) - 0.3 * total)


class Interpolating(Walking):
    """Steps at a point between a fast and an averaged sequence. `eval` goes to the average."""

    def step(self, closure=None):
        for p in self.params:
            z = self.state[p].setdefault("z", p.detach().clone()).sub_(0.3 * p.grad)
            p.data.lerp_(z, 0.4)

    def eval(self):
        self._towards_z(-1)

    def train(self):
        self._towards_z(0.5)

    def _towards_z(self, share):
        for p in self.params:
            p.data.lerp_(self.state[p]["z"], share)


class SharpnessAware(Walking):
    def first_step(self):
        for p in self.params:
            self.state[p]["before"] = p.detach().clone()
            p.data.add_(0.2 * p.grad)
            p.grad = None

    def second_step(self):
        for p in self.params:
            p.data = self.state[p]["before"] - 0.3 * p.grad

    def step(self, closure=None):
        self.first_step()
        closure()
        self.second_step()

    def describe(self):
        return "sharpness-aware"


def plain_step(optimizer, backward):
    backward()
    optimizer.step()


def step_and_evaluate(optimizer, backward):
    plain_step(optimizer, backward)
    optimizer.eval()
    optimizer.train()
    optimizer.eval()


def two_steps(optimizer, backward):
    backward()
    optimizer.first_step()
    backward()
    getattr(optimizer, "optimizer", optimizer).second_step()  # on the inner one itself


def with_closure(optimizer, backward):
    backward()
    optimizer.step(backward)


CASES = [
    (DualAveraging, plain_step),
    (Interpolating, step_and_evaluate),
    (SharpnessAware, two_steps),
    (SharpnessAware, with_closure),
]


def backward_of(model, task):
    def backward():
        model.zero_grad()
        mse_loss(model(task[0]), task[1] + 3).backward()

    return backward


@pytest.mark.parametrize(("kind", "iterate"), CASES)
def test_the_weights_follow_the_inner_optimizers_own_path(kind, iterate):
    model, (task,) = mlp(), regression_tasks([9])
    space, twin = random_space(model, scaling="max"), copy.deepcopy(model)
    base, V = parameters_to_vector(model.parameters()).detach(), space.basis()
    phi = base.clone().requires_grad_()

    def theta():
        return base + V @ (space.weights * (V.T @ (phi.detach() - base)))

    def at_theta():
        vector_to_parameters(theta(), twin.parameters())
        backward_of(twin, task)()
        phi.grad = parameters_to_vector(p.grad for p in twin.parameters())

    ours, plain = sg.Preconditioned(kind(model.named_parameters()), space), kind([phi])
    for _ in range(5):
        iterate(ours, backward_of(model, task))
        iterate(plain, at_theta)
    assert (theta() - base).norm() > 0.01
    torch.testing.assert_close(parameters_to_vector(model.parameters()), theta())


def test_that_path_is_saved():
    model, (task,) = mlp(), regression_tasks([9])
    space = random_space(model)
    twin = copy.deepcopy(model)
    first, second = (
        sg.Preconditioned(Interpolating(m.named_parameters()), space) for m in (model, twin)
    )
    step_and_evaluate(first, backward_of(model, task))
    twin.load_state_dict(model.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for optimizer, own in ((first, model), (second, twin)):
        step_and_evaluate(optimizer, backward_of(own, task))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_own_methods_see_preconditioned_gradients_and_may_clear_them():
    model, (task,) = mlp(), regression_tasks([9])
    space, base = random_space(model), parameters_to_vector(model.parameters()).detach()
    inner = SharpnessAware(model.named_parameters())
    optimizer = sg.Preconditioned(inner, space, precondition="gradient")
    backward_of(model, task)()
    g, V = parameters_to_vector(p.grad for p in model.parameters()), space.basis()
    optimizer.first_step()
    moved = parameters_to_vector(model.parameters()) - base
    torch.testing.assert_close(moved, 0.2 * V @ (space.weights * (V.T @ g)))
    assert all(p.grad is None for p in model.parameters())
    assert optimizer.describe() == "sharpness-aware"
    assert not hasattr(optimizer, "eval")
