"""The simulators, readers and statistics under the suites."""

import numpy as np
import pytest
import torch
from PIL import Image

import subgd_fast as sg
from subgd_fast.validation import basins, circuits, hbv, image_classes
from subgd_fast.validation.csv_files import finite, read_table
from subgd_fast.validation.report import Report, Row
from subgd_fast.validation.study import Study
from subgd_fast.validation.suites import hydrology, images, rlc

from .test_rivers import SHARED, write_basin

MIDDLE = np.mean(list(hbv.BOUNDS.values()), axis=1)


def study_in(folder, seed=0, data=()):
    return Study(folder, seed, True, data, lambda _: None)


def test_a_stage_runs_again_only_if_damaged_or_if_its_inputs_changed(tmp_path):
    def value(new, seed=0, setting=1):
        study = study_in(tmp_path, seed)
        study.depends_on(torch.full((2000,), setting))
        return int(study.stage("stage", lambda: {"x": torch.tensor(new)})["x"])

    assert [value(1), value(2), value(3, seed=1), value(4, setting=2)] == [1, 1, 3, 4]
    for file in (tmp_path / "stages").iterdir():
        file.write_bytes(file.read_bytes()[:-3])
    assert value(5) == 5


def test_intervals_and_significance():
    row = Row("a", 1, torch.arange(1.0, 101))
    assert row.median_interval == (40, 61)
    assert row.mean_interval == pytest.approx((50.5 - 5.7565, 50.5 + 5.7565), abs=1e-3)
    worse, noisy = Row("b", 1, row.scores + 1), Row("c", 1, row.scores + (-1) ** torch.arange(100))
    errors, accuracies = Report("", ""), Report("", "", higher_is_better=True)
    verdicts = [errors.beats(row, other) for other in (worse, noisy, row)]
    assert verdicts == [True, False, False]
    assert (accuracies.beats(row, worse), accuracies.beats(worse, row)) == (False, True)


def test_the_circuits_input_has_its_deviation():
    assert circuits.input_voltages((200, 2000), np.random.default_rng(0)).std() == pytest.approx(
        80, rel=0.02
    )


@pytest.mark.skipif(not SHARED.is_dir(), reason=f"there is no published trace in {SHARED}")
def test_the_published_trace():
    assert circuits.error_against_trace(SHARED / "rlc" / rlc.TRACE) < 0.02


def test_a_window_starts_from_the_voltage_before_it():
    record = torch.arange(24.0).view(1, 12, 2)
    x, y = rlc._windows(record, 4, 4)
    assert (x[:, 0, 1:].tolist(), y[:, 0, 0].tolist()) == ([[0, 0], [7, 0], [15, 0]], [1, 9, 17])


def test_hbv_holds_snow_until_it_melts():
    rain, temperature = np.array([100.0, 0, 0, 0]), np.array([-5.0, -5, 10, 10])
    water = hbv.simulate(MIDDLE, hbv.Forcing(rain, temperature, np.zeros(4), temperature))
    # 50 mm melt on each warm day. Dry soil takes in the first; (50 / 150)⁴ of the second runs off.
    assert water.flow.tolist() == pytest.approx([0, 0, 0, 0.055 * 50 / 81])


def test_hbv_conserves_water_and_can_be_calibrated():
    random = np.random.default_rng(0)
    forcing = hbv.Forcing(
        random.gamma(0.3, 15, 600), random.normal(3, 9, 600), np.full(600, 3.0), np.zeros(600)
    )
    low, high = np.array(list(hbv.BOUNDS.values())).T[..., None]
    parameters = random.uniform(low, high, (11, 50))
    assert hbv.water_lost(parameters, forcing) < 1e-12
    assert hbv.calibrate(forcing, hbv.simulate(parameters[:, 0], forcing).flow, 0)[1] > 0.99


def test_a_query_scores_the_nash_sutcliffe_efficiency_of_other_years(tmp_path):
    study = study_in(tmp_path)
    found = basins.load(study, 30)
    assert sorted(i for part in found.splits.values() for i in part) == list(range(1, 30))
    series = hydrology.Series(study, found)
    (x, y), (queried, truth) = series.episode(3, 14)
    assert (y[:, :362, 1].count_nonzero(), y[..., 1].count_nonzero()) == (0, 14)
    assert torch.equal(x[-1, -365:], queried[0, :365])
    # Cut into short samples, a whole year's support has the loss of the one long sample.
    (x, y), (long_x, long_y) = series.episode(3, 365)[0], series.windows(3, 365, 0)
    assert hydrology.weighted_error(x[..., :1], y).item() == pytest.approx(
        hydrology.weighted_error(long_x[:1, :, :1], long_y[:1]).item(), rel=1e-5
    )
    mean = truth[:, 365:, 0].mean().expand(8, 730, 1)
    assert float(hydrology.efficiency(mean, truth)) == pytest.approx(0, abs=1e-5)
    assert float(hydrology.efficiency(truth[..., :1], truth)) == 1


def test_camels_files_of_another_period_are_refused(tmp_path):
    write_basin(tmp_path, basins.HOME)
    with pytest.raises(sg.InputError, match="does not cover 1980-10 to 1999-09"):
        basins.load(study_in(tmp_path, data=[tmp_path]), 0)


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    file = tmp_path / "split.csv"
    file.write_bytes("\ufeffGauge_ID, split\r\n1031500, Train\r\n,\r\n".encode())
    assert read_table(file, gauge_id=basins.gauge_id, split=basins.split_name) == [
        (basins.HOME, "train")
    ]
    with pytest.raises(sg.InputError, match="with the columns nse"):
        read_table(file, nse=float)
    file.write_text("split\ntesting")
    with pytest.raises(sg.InputError, match="'testing' is none of"):
        read_table(file, split=basins.split_name)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_tables_delimiter(tmp_path, delimiter):
    (file := tmp_path / "pet.csv").write_text("month,pet\n1,0.5\n".replace(",", delimiter))
    assert read_table(file, pet=finite, month=int) == [(0.5, 1)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,0.5\n2,0,5", "line 3: 3 cells under 2 columns"),
        ("1", "line 2: 1 cells under 2 columns"),
        ("1,NaN", "line 2: 'NaN' is not finite"),
        ("", "no rows follow"),
    ],
)
def test_the_fault_in_a_table_is_named(tmp_path, rows, message):
    (file := tmp_path / "pet.csv").write_text(f"month,pet\n{rows}")
    with pytest.raises(sg.InputError, match=message):
        read_table(file, month=int, pet=finite)


def test_a_basin_cannot_be_in_two_splits(tmp_path):
    (tmp_path / "paper_split.csv").write_text("gauge_id,split\n7,train\n7,test")
    with pytest.raises(sg.InputError, match="puts 00000007 in train and in test"):
        basins._split(study_in(tmp_path, data=[tmp_path]), [], np.random.default_rng(0))


def test_a_folder_per_class(tmp_path):
    for split in image_classes.SPLITS:
        for label in range(5):
            (folder := tmp_path / split / f"n{label}").mkdir(parents=True)
            (folder / "._0.jpg").touch()
            for index in range(15):
                Image.new("RGB", (84, 84), (50 * label, 0, 255)).save(folder / f"{index}.JPG")
    read = image_classes.read(tmp_path)["val"][2]
    assert read.shape == (15, 3, 32, 32)
    assert read[0, :, 9, 9].tolist() == pytest.approx([100 / 255, 0, 1], abs=0.02)
    (folder / "3.JPG").write_text("not a picture")
    with pytest.raises(sg.InputError, match=r"3\.JPG cannot be read"):
        image_classes.read(tmp_path)


@pytest.mark.parametrize("layout", ["{split}/{label:02}", "images_{split}/alphabet/{label:02}"])
def test_omniglots_background_classes_are_split_in_two(layout, tmp_path):
    for split, labels in (("background", range(11)), ("evaluation", range(11, 16))):
        for label in labels:
            (folder := tmp_path / layout.format(split=split, label=label)).mkdir(parents=True)
            for index in range(15):
                Image.new("L", (16, 16), label).save(folder / f"{index}.png")
    splits = image_classes.read(tmp_path)
    labels = [[round(255 * float(own.mean())) for own in splits[s]] for s in image_classes.SPLITS]
    assert labels == [[*range(6)], [*range(6, 11)], [*range(11, 16)]]


def test_images_are_tuned_by_their_errors_and_trained_by_cross_entropy():
    logits, labels = torch.eye(4).requires_grad_(), torch.tensor([0, 1, 2, 0])
    errors, loss = images._errors(logits, labels), torch.nn.functional.cross_entropy(logits, labels)
    assert errors.item() == 0.25
    assert torch.equal(*(torch.autograd.grad(value, logits)[0] for value in (errors, loss)))
