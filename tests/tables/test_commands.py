"""`subgd fit`, `update` and `predict`, on files as people save them."""

import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

import subgd_fast as sg
from subgd_fast.cli import update
from subgd_fast.cli.main import build_parser, main
from subgd_fast.tables import cells

GROUPS = "007", "7", "=1+1", "Köln, Süd"
FIT = "fit", "in.csv", "--group", "site", "--target", "y", "-o", "model"


def table():
    random, count = np.random.default_rng(0), 20 * len(GROUPS)
    x, kind = random.normal(1000, 300, count).round(2), random.choice(["a", "@b"], count)
    y = x / 300 + np.repeat([-9, -3, 3, 9], 20) + (kind == "a") + random.normal(0, 0.1, count)
    days = np.tile(pd.date_range("2024-01-01", periods=20).strftime("%Y-%m-%d"), len(GROUPS))
    return pd.DataFrame(
        {"site": np.repeat(GROUPS, 20), "day": days, "kind": kind, "x": x, "y": y.round(3)}
    )


def as_csv(rows=None, **options):
    return (table() if rows is None else rows).to_csv(**{"index": False, **options})


def with_cell(column, row, value):
    rows = table().astype(object)
    rows.loc[row - 1, column] = value
    return as_csv(rows)


def with_days(form):
    return as_csv(table().assign(day=lambda rows: pd.to_datetime(rows["day"]).dt.strftime(form)))


@pytest.fixture
def subgd(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, text=None, code=0):
        if text is not None:
            Path("in.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        assert main(arguments) == code, capsys.readouterr().err
        out, err = capsys.readouterr()
        return err if code else json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture(scope="module")
def expected():
    rows = table()
    estimator = sg.FewShotRegressor(0).fit(rows.iloc[:, :-1], rows["y"], groups="site", order="day")
    assert np.std(estimator.predict(rows) - rows["y"]) < 0.2
    return estimator.predict(rows)


SPELLINGS = {
    "clean": [as_csv()],
    "semicolons": [as_csv(sep=";")],
    "tabs and CRLF": [as_csv(sep="\t", lineterminator="\r\n")],
    "byte-order mark": ["\ufeff" + as_csv()],
    "empty rows": ["\n" + as_csv().replace("\n7,", "\n\n,,,,\n7,") + "\n\n"],
    "title": ["Sites, as of May\n\n" + as_csv(sep=";")],
    "padded title": ["y,,,,\n,,,,\n" + as_csv()],
    "letter case": [as_csv(header=["SITE", "Day", " Kind", "X", "Y "])],
    "month names": [with_days("%d %b %Y")],
    "short years": [with_days("%d-%b-%y")],
    "day first": [with_days("%d.%m.%Y")],
    "thousands": [as_csv(table().assign(x=lambda rows: rows["x"].map("{:,.2f}".format)))],
    "decimal comma": [as_csv(sep=";", decimal=","), "--decimal", ","],
    "UTF-16": [as_csv(sep="\t").encode("utf-16"), "--encoding", "utf-16"],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_gives_the_clean_result(spelling, subgd, expected):
    text, *options = SPELLINGS[spelling]
    report = subgd(*FIT, "--order", "day", "--json", *options, text=text)
    assert (report["rows"], report["groups"]) == (80, 4)
    for text_to_predict, own in (
        (text, options if "--encoding" in options else []),
        (as_csv(), ["--decimal", "."]),
    ):
        found = subgd("predict", "model", "in.csv", "--json", *own, text=text_to_predict)
        assert found["prediction"] == pytest.approx(expected, abs=1e-6)


def test_parquet(subgd, expected):
    duckdb.from_df(table().astype({"day": "datetime64[us]"})).write_parquet("in[1].parquet")
    subgd("fit", "in[1].parquet", *FIT[2:], "--order", "day")
    subgd("predict", "model", "in[1].parquet", "-o", "out.parquet")
    written = duckdb.read_parquet("out.parquet").df()
    assert list(written["site"]) == list(table()["site"])
    assert list(written["prediction"]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (as_csv(), ["--group", "stie"], "no column 'stie'. Did you mean 'site'?"),
        (with_cell("x", 12, "broken"), [], "'x' has 'broken' in row 12, which is not a number"),
        (with_cell("y", 3, "12%"), [], "'y' has '12%' in row 3"),
        (with_cell("day", 5, "2024-13-01"), [], "'day' has '2024-13-01' in row 5"),
        (with_cell("site", 9, " "), [], "'site' has ' ' in row 9"),
        (as_csv(table()[:20]), [], "'site' has the single group '007', from row 1"),
        (as_csv(sep=";", decimal=","), [], "with --decimal ,"),
        (as_csv(), ["--decimal", ","], "not a number with a decimal comma"),
        (as_csv().replace(".", ","), [], "more cells in row 1"),
        (with_days("%m/%m/2024").replace("01/01", "01/02"), [], "may come first"),
        (as_csv().encode("latin-1"), [], "--encoding latin-1"),
        (as_csv(header=["site", "x", "kind", "x", "y"]), [], "'x' twice"),
        (as_csv(), ["--target", "site"], "must all differ"),
        (as_csv(), ["-o", "in.csv"], "would replace an input"),
        (as_csv().replace("\n7,", '\n"7,', 1).replace('"Köln, Süd"', "K"), [], "quote"),
        (
            as_csv() + 400 * as_csv(table()[:60], header=False) + '"7,,a,1,1\n7,,a,1,1\n',
            [],
            "quote",
        ),
        ("", [], "is empty"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_fault_is_named(text, options, message, subgd):
    (line,) = subgd(*FIT, *options, text=text, code=2).splitlines()
    assert message in line
    assert not Path("model").exists()


def test_from_fitting_to_served_predictions(subgd):
    assert "Adapting helps" in subgd(*FIT, "--plot", "errors.png", "--ignore", "day", text=as_csv())
    assert imread("errors.png").std() > 0.03
    before, rows = Path("model").read_bytes(), "site,kind,x,y\n07,a,900,7\n07,a,1200,8\n7,a,900,1\n"
    assert "row 4" in subgd("update", "model", "in.csv", text=rows + "7,a,much,1\n", code=2)
    assert Path("model").read_bytes() == before
    unseen = subgd("predict", "model", "in.csv", "--json", text=rows)
    report = subgd("update", "model", "in.csv", "--json")
    assert (report["rows"], report["new_groups"], report["updated_groups"]) == (3, ["07"], ["7"])
    seen = subgd("predict", "model", "in.csv", "--json")
    assert (unseen["unseen_groups"], seen["unseen_groups"]) == (["07"], [])
    assert seen["prediction"] == pytest.approx([7, 8, 1], abs=0.3)
    assert seen["upper"][0] - seen["lower"][0] < (unseen["upper"][0] - unseen["lower"][0]) / 5


def test_text_stays_text_and_no_cell_is_a_formula(subgd):
    subgd(*FIT, text=as_csv())
    rows = table().assign(**{"+note": "-2+3"})
    printed = subgd("predict", "model", "in.csv", text=as_csv(rows))
    subgd("predict", "model", "in.csv", "-o", "out.csv")
    assert printed == Path("out.csv").read_text("utf-8")
    header, *lines = csv.reader(io.StringIO(printed))
    assert header == [*table(), "'+note", "prediction", "lower", "upper"]
    site, _, kind, _, y, note, *_ = zip(*lines, strict=True)
    assert set(site) == {"007", "7", "'=1+1", "Köln, Süd"}
    assert {*kind, *note} == {"a", "'@b", "'-2+3"}
    assert list(map(float, y)) == list(rows["y"])
    assert subgd("update", "model", "out.csv", "--json")["new_groups"] == []
    again = subgd("predict", "model", "out.csv").partition("\n")[0]
    assert again.endswith("input_prediction,input_lower,input_upper,prediction,lower,upper")


@pytest.mark.filterwarnings("default::subgd_fast.SubGDWarning")
def test_rows_without_a_target_are_left_out_with_a_warning(subgd, capsys):
    Path("in.csv").write_text(with_cell("y", 7, "n/a"), "utf-8")
    assert main([*FIT, "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["rows"] == 79
    assert "Rows without 'y' are left out: 1, from row 7 on." in err


@pytest.mark.parametrize(
    ("text", "decimal", "value"),
    [
        ("1,234", ".", 1234),
        ("1,234", ",", 1.234),
        ("1.234,5", ",", 1234.5),
        ("1,234,567", None, 1234567),
        ("−1\u202f234.5", None, -1234.5),
        ("TRUE", None, 1),
        ("2,5E-1", ",", 0.25),
    ],
)
def test_numbers(text, decimal, value):
    found = cells.numbers(pd.Series([text, "#N/A", None]), decimal)
    assert list(found) == pytest.approx([value, np.nan, np.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("texts", "kind"),
    [
        (["2024.5", "2024.25"], "number"),
        (["$5", "$6"], "number"),
        (["1.2 kg", "3.0 kg"], "number"),
        (["05", *map(str, range(99))], "number"),
        (["007", "120"], "category"),
        (["May", "June"], "category"),
        (["2024-05", "2024-06"], "date"),
        (["May 5, 2024 10:00", ""], "date"),
    ],
)
def test_kinds(texts, kind):
    assert cells.kind_of(pd.Series(texts)) == kind


def test_long_whole_numbers_in_parquet_stay_apart(subgd):
    ids = "(10::DECIMAL(38, 0) * 10000000000000000 + range % 3)::DECIMAL(38, 0)"
    duckdb.sql(f"SELECT {ids} AS site, range AS y FROM range(30)").write_parquet("in.parquet")
    assert subgd("fit", "in.parquet", *FIT[2:], "--json")["groups"] == 3


def test_updates_at_the_same_time_lose_no_rows(subgd):
    subgd(*FIT, text=as_csv())
    arguments = build_parser().parse_args(["update", "model", "in.csv"])
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(update.run, [arguments] * 3))
    assert sg.FewShotRegressor.load("model").groups_["007"] == 80
