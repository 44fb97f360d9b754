"""Real training libraries: each trains, stops, and resumes from its own checkpoint bit for bit."""

import accelerate
import lightning
import peft
import pytest
import torch
import transformers
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import subgd_fast as sg

from ..helpers import (
    OPTIMIZERS,
    assert_near,
    every_optimizer,
    flat,
    mlp,
    not_the_base,
    random_space,
)

pytestmark = [not_the_base, pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch).*")]


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def language_model(dtype=torch.float32):
    """Its head is tied, it has dropout, and its norm layers start out equal."""
    torch.manual_seed(0)
    sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=17, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config).to(dtype)


def with_adapters():
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(language_model(), config)


def assert_resumed(whole, resumed, start, space):
    assert torch.equal(resumed, whole)
    moved, V = whole - start, space.basis().double()
    assert moved.norm() > 1e-3
    return float((moved - V @ (V.T @ moved)).norm() / moved.norm())


def run_trainer(model, folder, resume=None, bf16=False, **optimizer):
    tokens = torch.randint(17, (24, 8), generator=torch.Generator().manual_seed(1))
    arguments = transformers.TrainingArguments(
        output_dir=folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0.5,
        warmup_steps=1,
        bf16=bf16,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, **optimizer)
    trainer.train(resume and str(folder / resume))
    return flat(model)


class PreconditionedAdamW(sg.Preconditioned):
    def __init__(self, params, space, **settings):
        super().__init__(torch.optim.AdamW(params, **settings), space)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(sg.SubGD, {"lr": 3, "momentum": 0.9}), (sg.SubAdam, {}), (PreconditionedAdamW, {"lr": 0.05})],
    ids=OPTIMIZERS,
)
@pytest.mark.parametrize("route", ["optimizers", "optimizer_cls_and_kwargs"])
@pytest.mark.parametrize("build", [language_model, with_adapters])
def test_trainer(build, route, kind, settings, tmp_path):
    space = random_space(build())

    def run(resume=None):
        model = build()
        if route == "optimizers":
            given = kind(model.named_parameters(), space, **settings), None
        else:  # which regroups the parameters, and drops their names and the frozen ones
            given = kind, {"space": space, **settings}
        return run_trainer(model, tmp_path, resume, **{route: given}), model

    (whole, model), (resumed, _) = run(), run("checkpoint-2")
    assert assert_resumed(whole, resumed, flat(build()), space) < 1e-3
    for param, original in zip(model.parameters(), build().parameters(), strict=True):
        assert param.requires_grad or torch.equal(param, original)


def test_trainer_in_a_factored_subspace(tmp_path):
    tasks = [{"input_ids": ids, "labels": ids} for ids in torch.randint(17, (3, 2, 8))]
    space = sg.learn_subspace(with_adapters(), tasks, None, 2, rank=2, form="factored")

    def build():
        for name, param in (model := language_model()).named_parameters():
            param.requires_grad_(name in space.names)
        return model

    given = {"optimizer_cls_and_kwargs": (sg.SubGD, {"space": space, "lr": 30, "momentum": 0.9})}
    whole, resumed = (run_trainer(build(), tmp_path, r, **given) for r in (None, "checkpoint-2"))
    assert assert_resumed(whole, resumed, flat(build()), space) < 1e-3


def test_trainers_groups_change_nothing(tmp_path):
    space, named, bare = random_space(language_model()), language_model(), language_model()
    given = sg.SubGD(named.named_parameters(), space, 2.0), None
    expected = run_trainer(named, tmp_path, optimizers=given)
    given = sg.SubGD, {"space": space, "lr": 2.0}
    start = flat(language_model())
    moved = run_trainer(bare, tmp_path, optimizer_cls_and_kwargs=given) - start
    assert_near(moved, expected - start, 1e-4)


@pytest.mark.parametrize("pure", [True, False], ids=["pure", "autocast"])
def test_trainer_in_bfloat16(pure, tmp_path):
    space, dtype = random_space(language_model()), torch.bfloat16 if pure else torch.float32
    options = {"bf16": not pure, "optimizer_cls_and_kwargs": (sg.SubAdam, {"space": space})}
    whole, resumed = (
        run_trainer(language_model(dtype), tmp_path, resume, **options)
        for resume in (None, "checkpoint-2")
    )
    assert_resumed(whole, resumed, flat(language_model(dtype)), space)


def batches():
    generator = torch.Generator().manual_seed(2)
    x, y = (torch.randn(8, width, generator=generator) for width in (3, 1))
    return DataLoader(list(zip(x, y, strict=True)), batch_size=2)


@every_optimizer
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate(precision, make, tmp_path):
    space = random_space(mlp())

    def run(resume):
        accelerator = accelerate.Accelerator(
            cpu=True, mixed_precision=precision, gradient_accumulation_steps=2
        )
        optimizer = make((model := mlp()).named_parameters(), space)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        model, optimizer, data, scheduler = accelerator.prepare(
            model, optimizer, batches(), scheduler
        )
        if resume:
            accelerator.load_state(tmp_path)
        for epoch in range(resume, 2):
            for x, y in data:
                with accelerator.accumulate(model):
                    accelerator.backward(mse_loss(model(x), y))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 0.5)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            if epoch == 0:
                accelerator.save_state(tmp_path)
        return flat(model)

    assert assert_resumed(run(False), run(True), flat(mlp()), space) < 1e-3


class Regression(lightning.LightningModule):
    def __init__(self, make, space):
        super().__init__()
        self.network, self.make = mlp(), lambda params: make(params, space)

    def training_step(self, batch, _):
        return mse_loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = self.make(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_lightning(precision, name, tmp_path):
    space, file = random_space(mlp()), tmp_path / "stopped.ckpt"

    def run(epochs, **resuming):
        module = Regression(OPTIMIZERS[name], space)
        trainer = lightning.Trainer(
            accelerator="cpu",
            precision=precision,
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=0.5,
            default_root_dir=tmp_path,
            barebones=True,
        )
        trainer.fit(module, batches(), **resuming)
        trainer.save_checkpoint(file)
        return flat(module)

    whole, _, resumed = run(2), run(1), run(2, ckpt_path=file, weights_only=True)
    outside = assert_resumed(whole, resumed, flat(mlp()), space)
    assert outside < 1e-3 or precision == "bf16-true"  # whose weights are rounded
