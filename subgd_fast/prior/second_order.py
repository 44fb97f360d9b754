"""Levenberg-Marquardt on θ₀, A and every task's z together, for nearly noiseless targets.

An output of task t has the gradient g in the weights, and so [1, z_t] ⊗ g in W = [θ₀; Aᵀ]. Each
task's z is eliminated by projecting what it can fit out of that task's rows. The step is then
solved among the outputs, where the matrix is a product of two Gram matrices at any rank.
"""

import torch
from torch import Tensor

from ..engines.autograd_jacobians import AutogradJacobians
from ..engines.calling import prediction_of
from ..subspace.bases import Coordinates
from ..tasks.batch import Batch
from ..tasks.sampling import Pool
from ..tasks.task_set import TaskSet
from ..tasks.weights import along
from .judging import Solving
from .linear_family import Family, last_layer

MOST_OUTPUTS = 2048  # in a step, which takes the cube of that
_CHECKED_OUTPUTS = 1 << 16

# A moves so much less below the last layer. Tasks then differ almost linearly, which carries over
# to new ones; at 1, a few tasks are fitted along curves that others do not lie on.
_INNER_MOBILITY = 0.03
_TRIES, _CORRECTIONS = 6, 3

_Point = tuple[Tensor, Tensor]  # W and z


class JointFit:
    """`loss` is the mean squared error on rows that stay the same. If `straightened`, A starts
    with almost nothing below the last layer."""

    def __init__(
        self,
        solving: Solving,
        family: Family,
        tasks: TaskSet,
        generator: torch.Generator,
        straightened: bool,
    ) -> None:
        self._engine, self._key, self._generator = solving.budget.engine, solving.key, generator
        model, self._lengths = self._engine.model, tasks.lengths
        self._jacobians = AutogradJacobians(solving.budget, Coordinates.of(model.layout), self._key)
        self._pool, self._each = Pool(tasks, model.device), targets_per_sample(tasks)
        self._mobility = last_layer(model).double().clamp_min(_INNER_MOBILITY)
        W, z = torch.cat([family.base[None], family.directions]), solving.fit(family, tasks).z
        W[1:] *= self._mobility.to(W) if straightened else 1
        self._at, self._damping = (W, z.to(W)), 1e-2
        self._checked = self._draw(_CHECKED_OUTPUTS)
        self.loss = self._loss_at(self._at)

    def family(self) -> Family:
        W, z = self._at
        return Family(W[0], W[1:]).fitted_to(z)

    def step(self) -> bool:
        """Returns whether any damping lowered the loss."""
        (W, z), batch = self._at, self._draw(MOST_OUTPUTS)
        G, wide = self._gradients(batch), z.double()  # [T, m, n]
        count, m, _ = G.shape
        by_z = G @ W[1:].double().T
        curvature = by_z.mT @ by_z
        curvature.diagonal(dim1=1, dim2=2).add_(1e-6 * curvature.abs().mean() + 1e-300)
        fitting = torch.linalg.solve_ex(curvature, by_z.mT)[0]  # from residuals to a change of z
        followed = fitting @ G
        rows = G.baddbmm_(by_z, followed, alpha=-1).flatten(0, 1)
        system, of_A = rows @ rows.T, rows * self._mobility
        scale = float(system.diagonal().mean())
        tasks = (wide @ wide.T)[:, None, :, None]
        system.view(count, m, count, m).addcmul_((of_A @ of_A.T).view(count, m, count, m), tasks)
        phi = torch.cat([torch.ones_like(wide[:, :1]), wide], dim=1)

        def step_for(y: Tensor, L: Tensor) -> tuple[_Point, Tensor]:
            """The point that fits the residuals y, and how far the outputs should move."""
            dz = fitting @ y[..., None]
            fitted = (by_z @ dz)[..., 0]
            dW = phi.T @ (_solve(L, y - fitted)[:, None] @ G)[:, 0]
            dW[1:] *= self._mobility**2
            changes = (phi @ dW)[..., None]
            point = W + dW.to(W), z + (dz - followed @ changes)[..., 0].to(z)
            return point, fitted + (G @ changes)[..., 0]

        residuals, added = self._residuals(self._at, batch), 0.0
        for attempt in range(_TRIES):
            system.diagonal().add_(self._damping * scale - added)
            added, (L, failed) = self._damping * scale, torch.linalg.cholesky_ex(system)
            before, y = self.loss, residuals
            # Later passes allow for how the outputs bent on the way, with no new Jacobian.
            for correction in range(0 if failed else _CORRECTIONS):
                point, moved = step_for(y, L)
                if (loss := self._loss_at(point)) < self.loss:
                    self._at, self.loss = point, loss
                elif correction:
                    break
                y = self._residuals(point, batch) + moved
            if self.loss < before:
                self._damping /= 1 if attempt else 3
                return True
            self._damping *= 4
        return False

    def _draw(self, outputs: int) -> Batch:
        """Equally many distinct samples of each task."""
        most = max(1, min(*self._lengths, outputs // self._each // len(self._lengths)))
        rows = [
            torch.randperm(n, generator=self._generator, device="cpu")[:most] for n in self._lengths
        ]
        return self._pool.rows(torch.arange(len(rows), device="cpu"), torch.stack(rows))

    def _gradients(self, batch: Batch) -> Tensor:
        (W, z), samples = self._at, batch.fields[0].shape[1]
        theta = torch.addmm(W[0], z, W[1:]).repeat_interleave(samples, dim=0)
        singles = batch.only_inputs().map(lambda field: field.flatten(0, 1)[:, None])
        outputs = torch.arange(self._each, device=W.device).expand(len(theta), -1)
        G = self._jacobians(theta, singles, outputs, self._each).reshape(len(z), -1, W.shape[1])
        return G.double().mul_(self._roots(batch)[..., None])

    def _residuals(self, point: _Point, batch: Batch) -> Tensor:
        (W, z), targets = point, batch.fields[batch.form.input_count]
        outputs = self._engine.outputs(torch.addmm(W[0], z, W[1:]), batch.only_inputs())
        f = torch.stack([prediction_of(each, self._key) for each in outputs])
        return (targets.flatten(1).double() - f.flatten(1)) * self._roots(batch)

    def _roots(self, batch: Batch) -> Tensor:
        """[T, m]: of the weights."""
        ones = torch.ones_like(batch.fields[batch.form.input_count], dtype=torch.float64)
        return (
            (ones if batch.weights is None else ones * along(batch.weights, ones)).flatten(1).sqrt()
        )

    def _loss_at(self, point: _Point) -> float:
        return float(self._residuals(point, self._checked).square().mean().nan_to_num(torch.inf))


def targets_per_sample(tasks: TaskSet) -> int:
    return tasks.tasks[0][tasks.form.input_count].shape[1:].numel()


def _solve(L: Tensor, y: Tensor) -> Tensor:
    """cholesky_solve would copy the factor."""
    half = torch.linalg.solve_triangular(L, y.reshape(-1, 1), upper=False)
    solution: Tensor = torch.linalg.solve_triangular(L.mT, half, upper=True)
    return solution.view(y.shape)
