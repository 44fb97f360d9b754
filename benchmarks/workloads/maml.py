"""Second-order MAML on sinusoids, against TorchOpt, higher and torch.func."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import higher
import torch
import torchopt
from torch import Tensor, nn
from torch.func import grad, vmap
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.tasks.batch import Batch
from subgd_fast.tasks.reading import read_tasks
from subgd_fast.tasks.sampling import Episodes

from ..harness.race import OURS, Contender, Race, Setting, relative_error
from ..peers.cells import compile_fully
from ..peers.fleets import Params, loss_of
from .sinusoids import draw, flops_of_a_step, mlp

_SHOTS, _QUERIES, _INNER_LR, _LR = 5, 10, 0.01, 1e-3
_TOLERANCE = 1e-3  # of the losses along the way

# From the supports' and the queries' inputs and targets to the mean loss after one inner step.
MetaLoss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def maml(setting: Setting, T: int, iterations: int) -> Race:
    """T tasks to an iteration. The peers get the library's own episodes, drawn beforehand."""
    model, (pool,) = mlp(), draw(1024, 64)
    tasks = read_tasks(pool, torch.float32)
    episodes = list(islice(Episodes(tasks, T, _SHOTS, _QUERIES, 0, setting.device), iterations))
    ours = partial(
        sg.maml,
        model,
        pool,
        mse_loss,
        iterations=iterations,
        lr=_LR,
        inner_lr=_INNER_LR,
        tasks_per_batch=T,
        shots=_SHOTS,
        queries=_QUERIES,
    )

    def peer(make: Callable[[nn.Module], MetaLoss], count: int = iterations) -> Contender:
        own = copy.deepcopy(model)
        run = partial(_outer_loop, own, make(own))
        run(episodes[:1])  # compiles
        restart = partial(own.load_state_dict, model.state_dict())
        some = partial(run, episodes[:count])
        return Contender(some, _TOLERANCE, before=restart, scale=iterations / count)

    contenders = {
        OURS: Contender(lambda: ours().losses, _TOLERANCE),
        "torch.func": peer(_by_torch_func),
        "TorchOpt": peer(_by_torchopt),
        "higher": peer(_by_higher, max(1, min(iterations, 250 // T))),
    }
    if setting.compiles:
        contenders["torch.compile"] = peer(lambda own: compile_fully(_by_torch_func(own)))
    # A Hessian product costs about two gradients.
    flops = iterations * T * flops_of_a_step(model, 3 * _SHOTS + _QUERIES)
    return Race(
        contenders, "torch.func", lambda a, b: relative_error(a, b[: len(a)]), {"sgemm": flops}
    )


def _outer_loop(
    model: nn.Module, loss: MetaLoss, episodes: Sequence[tuple[Batch, Batch]]
) -> Tensor:
    adam, losses = torch.optim.Adam(model.parameters(), _LR, fused=True), []
    for support, query in episodes:
        adam.zero_grad()
        value = loss(support.inputs, support.targets, query.inputs, query.targets)
        value.backward()
        adam.step()
        losses.append(value.item())
    return torch.tensor(losses)


def _vmapped(model: nn.Module, step: Callable[[Params, Params], Params]) -> MetaLoss:
    params: Params = dict(model.named_parameters())
    loss = loss_of(model)

    def after_a_step(x: Tensor, y: Tensor, query_x: Tensor, query_y: Tensor) -> Tensor:
        return loss(step(params, grad(loss)(params, x, y)), query_x, query_y)

    return lambda *data: vmap(after_a_step)(*data).mean()


def _by_torch_func(model: nn.Module) -> MetaLoss:
    return _vmapped(model, lambda params, g: {k: p - _INNER_LR * g[k] for k, p in params.items()})


def _by_torchopt(model: nn.Module) -> MetaLoss:
    """Runs TorchOpt's functional interface under vmap, which is far faster than its MetaSGD."""
    sgd = torchopt.sgd(_INNER_LR)

    def step(params: Params, grads: Params) -> Params:
        updates, _ = sgd.update(grads, sgd.init(params), inplace=False)
        return torchopt.apply_updates(params, updates, inplace=False)

    return _vmapped(model, step)


def _by_higher(model: nn.Module) -> MetaLoss:
    """Runs higher on one task after another, since it cannot batch over tasks."""
    sgd = torch.optim.SGD(model.parameters(), _INNER_LR)

    def after_a_step(x: Tensor, y: Tensor, query_x: Tensor, query_y: Tensor) -> Tensor:
        with higher.innerloop_ctx(model, sgd, copy_initial_weights=False) as (adapted, inner):
            inner.step(mse_loss(adapted(x), y))
            return mse_loss(adapted(query_x), query_y)

    return lambda *data: torch.stack(list(map(after_a_step, *data))).mean()
