"""Data in the forms that other training code takes, each refused with its own remedy."""

import pytest
import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

import subgd_fast as sg

from ..helpers import mlp

X, Y = torch.zeros(4, 3), torch.zeros(4, 1)


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([TensorDataset(X, Y)], r"task 0 is a TensorDataset.*dataset\.tensors"),
        ([DataLoader(TensorDataset(X, Y))], "task 0 is a DataLoader.*default_collate"),
        ({"first": (X, Y)}, r"type dict\. Pass its values\(\)"),
        (mse_loss, "type function.*order of the arguments"),
        ([(X.double().numpy(), Y)], "type ndarray.*to the model's dtype"),
        ([({"input_ids": X}, Y)], "type dict.*several inputs"),
        ([((X, Y), (X, Y))], "type tuple.*how the pairs are nested"),
    ],
)
def test_the_remedy_fits_the_mistake(tasks, message):
    with pytest.raises(sg.InputError, match=message):
        sg.finetune(mlp(), tasks, mse_loss)


@pytest.mark.parametrize("loss_fn", [torch.nn.MSELoss, "mse"])
def test_a_loss_that_is_only_named(loss_fn):
    with pytest.raises(sg.InputError, match=r"an instance such as torch\.nn\.MSELoss\(\)"):
        sg.finetune(mlp(), [(X, Y)], loss_fn)


def test_a_task_that_is_asked_for_by_name():
    with pytest.raises(IndexError, match="place in the order given, not by 'first'"):
        sg.finetune(mlp(), [(X, Y)], mse_loss, 0).model("first")
