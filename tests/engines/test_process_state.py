"""The caller's other threads and forked children."""

import multiprocessing
import threading

import pytest
import torch
import torch._dynamo  # its import fails on the patches below
from torch import nn
from torch.autograd import forward_ad
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.engines.process_state import PROCESS_STATE
from subgd_fast.engines.randomness import TrialGenerator

from ..helpers import assert_near, mlp, random_space, regression_tasks


@pytest.fixture
def other_thread():
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    yield
    done.set()
    thread.join()


CALLS = {
    "native": lambda m, t: sg.finetune(mlp(), t, lambda f, y: (f - y)[y > -9].abs().mean(), 2),
    "loop": lambda m, t: sg.finetune(m, t, mse_loss, 2, engine="loop").predict(x for x, _ in t),
    "shared": lambda m, t: sg.finetune(m.eval(), t, mse_loss, 2, engine="shared"),
    "maml": lambda m, t: sg.maml(m, t, mse_loss, iterations=1, shots=2, queries=2),
    "heads": lambda m, t: sg.fit_heads(m, t, 0.1),
    "representation": lambda m, t: sg.learn_representation(m.eval(), t, mse_loss, steps=2),
    "solve": lambda m, t: sg.solve(m, sg.Subspace.random(m, 2), t),
}


@pytest.mark.usefixtures("other_thread")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_no_switch_of_the_process_is_touched(call, monkeypatch):
    model, tasks = mlp().insert(2, nn.Dropout()).append(nn.Mish()), regression_tasks([6, 6])
    native, state = mlp(), torch.get_rng_state()
    monkeypatch.setitem(globals(), "mlp", lambda: native)
    monkeypatch.setattr(torch.random, "fork_rng", pytest.fail)
    monkeypatch.setattr(torch._C, "_set_mkldnn_enabled", pytest.fail)
    monkeypatch.setattr(forward_ad, "enter_dual_level", pytest.fail)
    call(model, tasks)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.usefixtures("other_thread")
def test_a_trial_draws_what_the_seeded_global_generator_would():
    def drawn():
        x = torch.ones(2, 4, 4)
        attended = nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        return [torch.rand(3), torch.randn_like(x), torch.randperm(5), x.bernoulli(0.3), attended]

    state = torch.get_rng_state()
    with TrialGenerator(torch.device("cpu")) as trial:
        nn.functional.rrelu(torch.ones(2))
        assert not trial.has_drawn
        trial.seed(3)
        ours = drawn()
        assert trial.has_drawn
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(3)
    torch.testing.assert_close(ours, drawn())


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_works_while_a_thread_of_the_parent_holds_the_lock(set_threads):
    set_threads(2)
    model, tasks = mlp(64), regression_tasks([12] * 8)
    space = random_space(model)

    def job():
        torch.ones(1 << 20).sum()  # torch's own threads
        return sg.adapt(model, space, tasks, mse_loss, 0.1, 5).deltas

    expected, held, done = job(), threading.Event(), threading.Event()

    def hold():
        with PROCESS_STATE:
            held.set()
            done.wait()

    threading.Thread(target=hold).start()
    held.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_near(job(), expected))
    child.start()
    done.set()
    child.join(60)
    code = child.exitcode
    child.kill()
    assert code == 0
    assert_near(job(), expected)
