"""Bad tasks are refused with the task, the field and the row, and with a remedy."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset

import subgd_fast as sg

from ..helpers import mlp

X, Y = torch.zeros(4, 3), torch.zeros(4, 1)


def spoiled(values, row):
    return values.index_fill(0, torch.tensor(row), torch.nan)


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([DataLoader(TensorDataset(X, Y))], r"task 0 is a DataLoader.*loader\.dataset"),
        (mse_loss, "type function.*order of the arguments"),
        ({7: (X, Y)}, "must be a string, not 7"),
        ([({"input_ids": X}, Y)], "do not fit the arguments of forward.*as one dict"),
        ([((X, Y), (X, Y))], "as one tuple.*how the pairs are nested"),
        ([(X, X, Y)], r"task 0 is not a pair.*\(\(x, z\), y\)"),
        ([{"input": X}], "no 'labels' to take as targets"),
        ({"a": (X, Y), "b": ({"input": X}, Y)}, r"task 'b' has the fields inputs\['input'\]"),
        ({"a": ({"x": X, "k": X[:3]}, Y)}, r"task 'a' has 3 inputs\['k'\] and 4 inputs\['x'\]"),
        ({"a": ({"input": spoiled(X, 2)}, Y)}, r"inputs\['input'\] of task 'a' .* in row 2"),
        ({"a": (X, Y), "b": (X, spoiled(Y, 3).numpy())}, "targets of task 'b' .* in row 3"),
        ([({"input": X, "text": ["a"] * 4}, Y)], r"inputs\['text'\] of task 0 must be a tensor"),
        ([([[1.0], [1.0, 2.0]], Y[:2])], "inputs of task 0 must be .* rectangular"),
        ([(np.ma.masked_equal(X.numpy(), 0), Y)], "masked array"),
        ([(X, 3.0)], "targets of task 0 are one number"),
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


@pytest.mark.parametrize("engine", ["native", "vmap", "loop"])
@pytest.mark.parametrize("task", ["a", "b"])
def test_a_label_out_of_bounds_is_found_in_the_callers_rows(engine, task):
    tasks = {name: (torch.randn(12, 3), torch.zeros(12).long()) for name in "ab"}
    tasks[task][1][9] = 5
    weights = {task: torch.arange(12) > 1}
    with pytest.raises(sg.InputError, match=f"task '{task}'.* [Rr]ow 9"):
        sg.finetune(torch.nn.Linear(3, 2), tasks, cross_entropy, 1, weights=weights, engine=engine)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": {"c": Y}}, "no task 'c'"),
        ({"weights": [Y + 1]}, "2 tasks and 1 weights"),
        ({"weights": {"b": torch.tensor([1, 1, -1, 1])}}, "weights of task 'b' .* row 2"),
        ({"weights": {"b": torch.ones(3)}}, r"weights of task 'b' are \[3\]"),
        ({"weights": {"b": Y}}, "All weights of task 'b' are 0"),
        ({"validation": {"a": (X, Y)}}, "validation set 'b' is missing"),
        ({"validation": {"a": (X, Y), "b": (X, spoiled(Y, 1))}}, "validation set 'b' .* row 1"),
        ({"validation_weights": [Y, Y]}, "need validation sets"),
        ({"loss_fn": None}, "leaves its targets unused"),
    ],
)
def test_what_goes_with_the_tasks(arguments, message):
    with pytest.raises(sg.InputError, match=message):
        sg.finetune(mlp(), {"a": (X, Y), "b": (X, Y)}, **{"loss_fn": mse_loss, **arguments})


def test_a_model_without_a_loss_of_its_own():
    with pytest.raises(sg.InputError, match="no `loss` of one number"):
        sg.finetune(mlp(), [{"input": X}], None)


def test_a_dataset_is_no_input_to_predict_from():
    with pytest.raises(sg.InputError, match=r"inputs of task 0 .* not a TensorDataset"):
        sg.finetune(mlp(), [(X, Y)], mse_loss, 0).predict([TensorDataset(X)])


def test_meta_learning_names_the_row_too():
    ids, bad = torch.zeros(6).long(), torch.tensor([0, 0, 0, 0, 99, 0])
    tasks = {"a": (ids, torch.ones(6, 1)), "b": (bad, torch.ones(6, 1))}
    with pytest.raises(sg.InputError, match=r"task 'b'.* Row 4"):
        sg.maml(torch.nn.Embedding(3, 1), tasks, mse_loss, iterations=5, shots=2, queries=2)
