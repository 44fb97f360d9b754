"""The CUDA kernel's whole loop, against the CPU's: on a GPU, or built for the host."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import subgd_fast as sg

from ..families import family, stack
from ..helpers import GPU, GPU_BACKENDS, assert_near, random_space

pytestmark = [
    pytest.mark.skipif("cuda" not in GPU_BACKENDS, reason="needs a GPU, or the build for the host"),
    pytest.mark.parametrize("backend", ["cuda"]),
]
both_families = pytest.mark.parametrize("name", ["stack", "euler"])


def assert_as_cpu(run, backend, tolerance=1e-5):
    result, expected = run(backend=backend, device=GPU), run()
    assert result.engine == "native", result.engine_reason
    assert_near(result.deltas.cpu(), expected.deltas, tolerance)
    assert (result.steps.tolist(), result.diverged) == (expected.steps.tolist(), expected.diverged)
    return result, expected


@both_families
def test_adam_on_minibatches(name, backend):
    model, tasks = family(name, [3, 9, 5, 40])  # more tasks than the host's build has blocks
    run = partial(sg.finetune, model, tasks, F.mse_loss, 3, 1e-2, 4, record_every=2)
    result, expected = assert_as_cpu(run, backend, 1e-4)
    assert_near(result.increments.cumsum(1).cpu(), expected.increments.cumsum(1), 1e-4)
    inputs = [x for x, _ in tasks]
    for output, wanted in zip(result.predict(inputs), expected.predict(inputs), strict=True):
        assert_near(output.cpu(), wanted, 1e-4)


def test_a_shuffle_too_long_for_shared_memory(backend):
    model, tasks = family("stack", [9000, 6])
    assert_as_cpu(
        partial(sg.finetune, model, tasks, F.mse_loss, 2, 0.1, 4, optimizer="sgd"), backend
    )


@pytest.mark.parametrize("samples", [1, 7, 13, 32])
def test_layers_wider_than_a_block(samples, backend):
    """Each count of samples deals the products out differently."""
    widths = [3, 132, 21, 44, 70, 2]
    model = nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(widths)))
    tasks = [(torch.randn(samples, 3), torch.randn(samples, 2))]
    assert_as_cpu(
        partial(sg.adapt, model, random_space(model, 19, 19), tasks, F.mse_loss, 9, 1), backend
    )


@pytest.mark.parametrize("storage", ["float32", "bfloat16", "float16", "int8"])
def test_subspace_steps_with_early_stopping(storage, backend):
    model, tasks = family("stack", [5, 37])
    tasks.append(tasks[1])
    held_out = [(x, y + shift) for (x, y), shift in zip(tasks, [0, 9, -9], strict=True)]
    space, options = random_space(model, 5).to(storage), {"patience": 1, "validate_every": 2}
    run = partial(
        sg.adapt, model, space, tasks, F.huber_loss, 0.5, 5, validation=held_out, **options
    )
    assert len(set(assert_as_cpu(run, backend)[0].steps.tolist())) > 1


@pytest.mark.parametrize(
    "loss_fn",
    [F.l1_loss, lambda y, t: F.cross_entropy(y.flatten(0, 1), t.flatten(), ignore_index=1)],
    ids=["absolute", "cross-entropy"],
)
@both_families
def test_every_activation_with_frozen_and_tied_weights(name, loss_fn, backend):
    model = nn.Sequential(nn.Sigmoid(), stack(3), nn.Tanh(), nn.Linear(3, 3), nn.GELU("tanh"))
    model.extend([model[3], nn.ReLU(), nn.Linear(3, 2)])
    model[1][2].weight.requires_grad_(False)
    if name == "euler":
        dynamics, model = model, sg.EulerStateSpace(1, 2, dt=0.5, initial_state=True)
        model.dynamics = dynamics
    targets = torch.randn(35, 2, 2) if loss_fn is F.l1_loss else torch.randint(2, (35, 2))
    tasks = [(torch.randn(35, 2, 3), targets)]
    assert_as_cpu(partial(sg.finetune, model, tasks, loss_fn, 1, 1.0, optimizer="sgd"), backend)


def test_tune_and_divergence(backend):
    model, tasks = family("stack", [5, 3])
    run = partial(
        sg.tune, model, None, [tasks], F.mse_loss, rates=[0.1, 1e7], max_steps=3, widen=False
    )
    scores, expected = run(backend=backend, device=GPU).scores, run().scores
    torch.testing.assert_close(scores, expected, rtol=1e-5, atol=0)
    assert scores[-1, -1] == torch.inf


@both_families
def test_a_task_depends_on_no_other(name, backend):
    """Alone, and two or four to a block. One diverges at once, and one stops early."""
    processors = (
        3 if GPU.type == "cpu" else torch.cuda.get_device_properties().multi_processor_count
    )
    model, tasks = family(name, [5, 2, 3, 4] + [2] * (2 * processors - 3))
    tasks = [(x[:, :3], y[:, :3]) for x, y in tasks]
    tasks[1], held_out = (tasks[1][0], 1e30 * tasks[1][1]), [*tasks]
    held_out[2] = tasks[2][0], -tasks[2][1]
    space, options = random_space(model, 5), {"validate_every": 1, "patience": 1, "batch_size": 4}

    def run(count, **where):
        own = {"validation": held_out[:count], **options, **where}
        return sg.adapt(model, space, tasks[:count], F.mse_loss, 0.1, 2, **own)

    alone = run(1, backend=backend, device=GPU).coefficients
    with pytest.warns(sg.SubGDWarning, match=r"diverged \(1\)"):
        in_pairs = run(processors + 1, backend=backend, device=GPU).coefficients
    with pytest.warns(sg.SubGDWarning, match=r"diverged \(1\)"):
        in_fours, _ = assert_as_cpu(partial(run, len(tasks)), backend)
    assert torch.equal(in_fours.coefficients[: len(in_pairs)], in_pairs)
    assert torch.equal(in_pairs[:1], alone)
    assert in_fours.steps[:3].tolist() == [2, 0, 0]


@pytest.mark.parametrize(
    ("reason", "model", "loss_fn"),
    [
        ("without dropout", lambda: stack().append(nn.Dropout()), F.mse_loss),
        (
            "shared memory",
            lambda: nn.Sequential(nn.Linear(3, 4000), nn.Linear(4000, 1)),
            F.mse_loss,
        ),
        ("loss_fn", stack, nn.MSELoss(reduction="sum")),
    ],
)
def test_what_the_kernel_cannot_take_runs_on_a_general_engine(reason, model, loss_fn, backend):
    tasks = family("stack", [4, 4])[1]
    tuned = sg.finetune(model(), tasks, loss_fn, 1, optimizer="sgd", backend=backend, device=GPU)
    assert (tuned.engine, reason in tuned.engine_reason) == ("vmap", True)
