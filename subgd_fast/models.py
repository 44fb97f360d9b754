"""Modules for dynamical systems."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .errors import InputError, check_choice, check_count, check_number
from .reference.networks import integrated_states

_STAGES = {"euler": 1, "rk4": 4}


class EulerStateSpace(nn.Module):
    """A neural state-space model under forward Euler: xₜ₊₁ = xₜ + dt · f([xₜ, uₜ]).

    It maps inputs u [samples, steps, inputs] to [samples, steps, outputs]: at step t, the first
    `outputs` entries of xₜ₊₁. f is the attribute `dynamics`, a stack of linear layers.

    Args:
        hidden: the width of f's hidden layer, or one width for each of several.
        outputs: how many of the states are observed. By default all.
        activation: makes the module that follows each hidden layer.
        initial_state: x₀ is zero unless this is set. Then the input has `states` more features,
            which hold x₀ at step 0; `pack` puts them there. `inputs` may then be 0.
        method: "rk4" takes each step by Runge-Kutta 4, with uₜ held over the step.
    """

    def __init__(
        self,
        inputs: int,
        states: int,
        hidden: int | Sequence[int] = 50,
        outputs: int | None = None,
        *,
        dt: float = 1.0,
        activation: Callable[[], nn.Module] = nn.Tanh,
        initial_state: bool = False,
        method: str = "euler",
    ) -> None:
        super().__init__()
        widths = list(hidden) if isinstance(hidden, Sequence) else [hidden]
        outputs = states if outputs is None else outputs
        check_count("inputs", inputs, 0 if initial_state else 1)
        for name, count in [("states", states), ("outputs", outputs)]:
            check_count(name, count, 1)
        for width in widths:
            check_count("hidden", width, 1)
        check_number("dt", dt)
        check_choice("method", method, tuple(_STAGES))
        if outputs > states:
            raise InputError(
                f"outputs={outputs} is above states={states}. Add states, or follow this module "
                "with an nn.Linear."
            )
        if isinstance(activation, nn.Module) or not callable(activation):
            raise InputError("activation must make a module: pass nn.ReLU, not nn.ReLU().")
        self.inputs, self.states, self.outputs = inputs, states, outputs
        self.dt, self.initial_state, self.method = float(dt), initial_state, method

        self.dynamics = nn.Sequential()
        for index, sizes in enumerate(pairwise([states + inputs, *widths, states])):
            self.dynamics.extend([activation()] if index else [])
            self.dynamics.append(nn.Linear(*sizes))
        # With the usual scale, the state of a long sequence would grow without bound.
        with torch.no_grad():
            for param in self.dynamics[-1].parameters():
                param.mul_(0.01)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"method": "euler", **state})  # the first release had no other

    @property
    def stages(self) -> int:
        """How often a step evaluates f."""
        return _STAGES[self.method]

    @staticmethod
    def pack(inputs: Tensor, initial_state: Tensor) -> Tensor:
        """Joins u [samples, steps, inputs] and x₀ [samples, states], for `initial_state=True`."""
        if inputs.ndim != 3 or initial_state.ndim != 2 or len(inputs) != len(initial_state):
            raise InputError(
                f"Cannot pack shapes {list(inputs.shape)} and {list(initial_state.shape)}. Pass "
                "[samples, steps, inputs] and [samples, states]."
            )
        return torch.cat([inputs, initial_state[:, None].expand(-1, inputs.shape[1], -1)], dim=2)

    def check_inputs(self, inputs: Tensor) -> None:
        """Raises InputError unless they are [samples, steps, features]."""
        if isinstance(self.dt, Tensor):
            raise InputError("dt must be a number. To learn it, let `dynamics` scale its output.")
        features = self.inputs + self.states * self.initial_state
        if inputs.ndim != 3 or inputs.shape[2] != features or not inputs.shape[1]:
            hint = "Add x₀ with pack(u, x0)" if self.initial_state else "One sequence is u[None]"
            raise InputError(
                f"EulerStateSpace takes [samples, steps, {features}], not {list(inputs.shape)}. "
                f"{hint}."
            )

    def forward(self, inputs: Tensor) -> Tensor:
        self.check_inputs(inputs)
        settings = self.states, self.dt, self.initial_state, self.stages
        return integrated_states(self.dynamics, inputs, *settings)[..., : self.outputs]

    def extra_repr(self) -> str:
        names = "inputs", "states", "outputs", "dt", "initial_state", "method"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
