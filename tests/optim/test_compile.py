"""torch.compile, the registered operators, and the preconditioner as a function."""

import gc

import pytest
import torch
from torch.func import functional_call, grad, jvp, vmap
from torch.nn.functional import mse_loss

import subgd_fast as sg

from ..helpers import (
    OPTIMIZERS,
    assert_near,
    backward,
    every_optimizer,
    flat,
    mlp,
    not_the_base,
    precondition,
    random_space,
    train,
)

pytestmark = not_the_base


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled_and_eager(make, dtype, **options):
    """How far each moves, with a tensor rate that changes, a strided tensor and a frozen one."""
    space, moves = random_space(mlp()), []
    for compiled in (True, False):
        model = mlp().to(dtype)
        model[2].weight.data = model[2].weight.data.T.contiguous().T
        start, optimizer = flat(model), make(model.named_parameters(), space)
        model[4].bias.requires_grad_(False)
        rate = optimizer.param_groups[0]["lr"] = torch.tensor(0.25)
        step = torch.compile(optimizer.step, **options) if compiled else optimizer.step
        for seed in range(4):
            backward(model, seed)
            with torch.compiler.set_stance("fail_on_recompile" if seed > 1 else "default"):
                step()
            rate *= 0.5
        moves.append(flat(model.requires_grad_()) - start)
    return moves


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["SubGD", "SubAdam"])
def test_the_step_is_one_graph(name, dtype):
    moves = compiled_and_eager(OPTIMIZERS[name], dtype, fullgraph=True, backend="aot_eager")
    assert_near(*moves)


def test_the_step_under_inductor():
    assert_near(*compiled_and_eager(OPTIMIZERS["SubGD"], torch.float32, fullgraph=True))


def test_preconditioned_compiles_around_its_inner_optimizer():
    called = set()

    def record(graph, _):
        called.update(str(node.target) for node in graph.graph.nodes)
        return graph

    assert_near(*compiled_and_eager(OPTIMIZERS["Preconditioned"], torch.float32, backend=record))
    assert {"subgd_fast.project", "subgd_fast.back_project"} <= called


def test_a_compiled_step_skips_a_gradient_that_is_not_finite():
    model = mlp()
    optimizer = sg.SubAdam(model.named_parameters(), random_space(model))
    backward(model)
    model[0].bias.grad[0] = torch.nan
    torch.compile(optimizer.step, fullgraph=True, backend="aot_eager")()
    assert torch.equal(flat(model), flat(mlp()))
    assert not any(value.any() for value in optimizer.state[model[0].weight].values())


@every_optimizer
def test_a_compiled_model(make):
    space, model, twin = random_space(mlp()), mlp(), mlp()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    moved = train(compiled, make(compiled.named_parameters(), space), range(2))
    assert_near(moved, train(twin, make(twin.named_parameters(), space), range(2)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opcheck(dtype, backend):
    model, ops = mlp().to(dtype), torch.ops.subgd_fast
    optimizer = sg.SubGD(model.named_parameters(), random_space(mlp()), backend=backend)
    traced, slots = optimizer._binding.plans().traced, [0, 1, 3, 7]
    tensors = [optimizer._binding.params[slot].detach() for slot in slots]
    halves = slots if dtype == torch.bfloat16 else []
    residuals = [optimizer._binding.residuals[slot] for slot in halves]
    for op, *arguments in (
        (ops.project, traced.weights, tensors, slots),
        (ops.back_project, torch.randn(1, 4), tensors, slots, residuals, halves),
        (ops.precondition, torch.randn(3, len(flat(model)))),
    ):
        assert set(torch.library.opcheck(op, (traced.handle, *arguments)).values()) == {"SUCCESS"}


def test_the_function_is_the_equation(backend):
    model = mlp()
    space, g = random_space(model), torch.randn(2, 3, len(flat(model)))
    P = sg.precondition_fn(space, model, backend=backend)
    expected = torch.stack([precondition(space, row.double()) for row in g.flatten(0, 1)])
    assert_near(P(g).flatten(0, 1), expected)
    assert_near(vmap(vmap(P), in_dims=2)(g.permute(1, 2, 0)).flatten(0, 1), expected)
    assert_near(jvp(P, (g[0, 1],), (g[0, 0],))[1], expected[0])
    assert P(g[0, 0].bfloat16()).dtype == torch.bfloat16

    named = space.contents.layout.unflatten(g[0, 0])
    result = P(dict(reversed(named.items())))
    assert_near(torch.cat([result[name].flatten() for name in named]), expected[0])


def test_its_derivatives():
    model = mlp(2).double()
    P = sg.precondition_fn(random_space(model), model)
    g = torch.randn(len(flat(model)), dtype=torch.float64, requires_grad=True)
    modes = {"check_forward_ad": True, "check_batched_forward_grad": True}
    assert torch.autograd.gradcheck(P, g, **modes)
    assert torch.autograd.gradgradcheck(lambda g: P(g.sin()) ** 2, g)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_meta_gradient_through_the_inner_loop(compiled):
    model = mlp(4)
    space, (x, y) = random_space(model), (torch.randn(3, 5, 3), torch.randn(3, 5, 1))
    start = {name: param.detach() for name, param in model.named_parameters()}
    V, w, layout = space.basis(), space.weights, space.contents.layout

    def dense(grads):
        return layout.unflatten(V @ (w * (torch.cat([g.flatten() for g in grads.values()]) @ V)))

    def meta_gradient(P):
        def loss(params, x, y):
            return mse_loss(functional_call(model, params, x), y)

        def adapted_loss(params, x, y):
            steps = P(grad(loss)(params, x, y))
            return loss({name: params[name] - 5 * steps[name] for name in params}, x, y)

        return grad(lambda params: vmap(adapted_loss, (None, 0, 0))(params, x, y).mean())

    ours = meta_gradient(sg.precondition_fn(space, model))
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    torch.testing.assert_close(ours(start), meta_gradient(dense)(start), rtol=1e-4, atol=1e-6)


def test_two_functions_compile_in_one_process():
    model, g = mlp(), torch.randn(len(flat(mlp())))
    for space in (random_space(model), random_space(model)):
        P = torch.compile(sg.precondition_fn(space, model), backend="aot_eager", dynamic=True)
        assert_near(P(g), precondition(space, g.double()))


def test_a_graph_keeps_its_basis_alive():
    model = mlp()
    space, g = random_space(model), torch.randn(len(flat(model)), requires_grad=True)
    total = sg.precondition_fn(space, model)(g).sum()
    gc.collect()
    total.backward()
    assert_near(g.grad, precondition(space, torch.ones_like(g).double()))


def test_gradients_of_another_model_are_refused():
    model = mlp()
    P, named = sg.precondition_fn(random_space(model), model), dict(model.named_parameters())
    for message, grads in (
        ("a tensor", torch.ones(7)),
        ("float64", flat(model)),
        ("'0.bias'", {**named, "0.bias": torch.ones(2)}),
        ("'extra'", {**named, "extra": torch.ones(2)}),
        ("'0.weight'", dict(list(named.items())[1:])),
    ):
        with pytest.raises(sg.InputError, match=message):
            P(grads)


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="needs a newer torch")
@pytest.mark.parametrize("name", ["project", "back_project", "precondition"])
def test_inductor_leaves_the_operators_out_of_its_cuda_graphs(name):
    sg.precondition_fn(random_space(mlp()), mlp())  # which registers them
    assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.subgd_fast, name).default.tags
