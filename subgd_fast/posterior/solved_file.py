"""What a solved fleet adds to a fleet file: error bars, and on request the samples."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import InputError
from ..fleet.table import Columns
from ..storage.container import StoredFile
from ..tasks.form import Form
from .calibration import Curve
from .likelihoods import KINDS
from .noise import LEVELS, NOISE_KINDS, NoisePrior
from .problem import Problem
from .records import Record, read_samples, stored_samples

PLAIN_COLUMNS = "coefficients", "steps", "diverged"
_FLAGS = "unexplained", "unconverged"
_OF_SAMPLES = "correlation_lengths", "noise_priors"


def stored(
    problem: Problem, columns: Columns, calibration: float, curve: Curve, samples: bool
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    records, rank = columns["records"], len(problem.scales)
    contractions = [record.contraction for record in records]
    tensors = {
        name: columns[name] for name in (*PLAIN_COLUMNS, *_FLAGS, "noise", "predictive_noise")
    }
    tensors |= {
        "contractions": pad_sequence(contractions, True)
        if records
        else torch.zeros(0, 1, rank, device="cpu"),
        "contraction_rows": torch.tensor(
            [len(K) for K in contractions], dtype=torch.int64, device="cpu"
        ),
        "prior_deviations": problem.scales,
        "calibration": torch.tensor(calibration, dtype=torch.float64, device="cpu"),
        "likelihood": torch.tensor(KINDS.index(type(problem.likelihood)), device="cpu"),
    }
    if curve.bounded:
        tensors["calibration_curve"] = torch.tensor(curve[:2], dtype=torch.float64, device="cpu")
    if problem.noise is None or problem.form is None:
        return {}, tensors
    kind, scales, log_prior, typical, yardstick = problem.noise
    tensors |= {"misfit": columns["misfit"], "noise_scales": scales, "noise_prior": log_prior}
    if samples:
        tensors |= {name: columns[name] for name in _OF_SAMPLES}
        tensors |= stored_samples([record.samples for record in records])
    settings = {
        "inputs": problem.form.inputs,
        "targets": problem.form.targets,
        "shifted": problem.likelihood.shifted,
        "probabilities": problem.likelihood.of_probabilities,
        "max_steps": int(problem.max_steps),
        "tolerance": float(problem.tolerance),
        "noise": [kind, typical, yardstick],
    }
    return {"solver": settings}, tensors


def restored(file: StoredFile, rows: Tensor) -> tuple[Problem, Columns, float, Curve]:
    """The problem, the columns beside the plain ones, and the calibration."""
    if "contractions" not in file.names:
        raise InputError(
            f"{file.path} holds no error bars. Open it with TaskModels.load, or save it with "
            "error_bars=True or samples=True."
        )
    count, rank = rows.shape
    scales, K = (
        file.tensor("prior_deviations", rank),
        file.tensor("contractions", count, None, rank),
    )
    kind = int(file.tensor("likelihood", dtype=torch.int64))
    if not 0 <= kind < len(KINDS) or not (scales > 0).all():
        raise file.damaged("invalid likelihood or prior")
    columns: Columns = {"noise": file.tensor("noise", count, None)}
    columns["predictive_noise"] = file.tensor("predictive_noise", *columns["noise"].shape)
    problem, samples = Problem(KINDS[kind](), scales.to(rows)), [None] * count
    if settings := file.fields.get("solver"):
        with file.refusing_damage():
            problem = _problem(file, settings, problem, columns["noise"].shape[1])
        assert problem.noise is not None
        assert problem.form is not None
        columns["misfit"] = file.tensor("misfit", count, 4)
        shapes = (count,), (count, len(problem.noise.log_prior))
        has_samples = "sample_groups" in file.names
        for name, shape, dtype in zip(
            _OF_SAMPLES, shapes, (torch.float64, torch.float32), strict=True
        ):
            columns[name] = (
                file.tensor(name, *shape)
                if has_samples
                else torch.ones(shape, dtype=dtype, device="cpu")
            )
        samples = read_samples(file, problem.form, count) if has_samples else samples  # type: ignore[assignment]
    columns = {name: column.to(rows.device) for name, column in columns.items()}
    columns |= {name: file.tensor(name, count, dtype=torch.bool) for name in _FLAGS}
    lengths = [K.shape[1]] * count
    if file.version > 1:
        lengths = file.tensor("contraction_rows", count, dtype=torch.int64).tolist()
    parts = zip(samples, K.to(rows), lengths, strict=True)
    columns["records"] = [Record(fields, own[:length]) for fields, own, length in parts]
    return problem, columns, float(file.tensor("calibration")), _curve(file)


def _curve(file: StoredFile) -> Curve:
    if "calibration_curve" not in file.names:
        return Curve()
    points = file.tensor("calibration_curve", 2, None)
    if not (points.numel() and (points > 0).all() and (points[0].diff() > 0).all()):
        raise file.damaged("an invalid calibration")
    counts, ratios = points.tolist()
    return Curve(counts, ratios, bounded=True)


def _problem(file: StoredFile, settings: dict[str, Any], plain: Problem, channels: int) -> Problem:
    kind, typical, yardstick = settings["noise"]
    tensors = file.tensor("noise_scales", channels), file.tensor("noise_prior", None)
    if kind not in NOISE_KINDS or len(tensors[1]) != LEVELS * (kind == "estimated"):
        raise file.damaged("an invalid noise")
    scales, log_prior = (tensor.to(plain.scales.device) for tensor in tensors)
    return Problem(
        type(plain.likelihood)(bool(settings["shifted"]), bool(settings.get("probabilities"))),
        plain.scales,
        Form.from_templates(settings["inputs"], settings["targets"]),
        int(settings["max_steps"]),
        float(settings["tolerance"]),
        kind == "estimated",
        NoisePrior(str(kind), scales, log_prior, float(typical), float(yardstick)),
    )
