"""Every case of cases.py, on pytest-benchmark. A wrong answer fails; a missed goal does not."""

import shutil

import pytest

from .harness.race import NotHereError


def test_case(case, form, limits, rows, benchmark, tmp_path):
    if benchmark.disabled:
        pytest.exit("pytest-benchmark is disabled. For a short check that all runs, use --tiny.")

    def timer(ours, before, rounds):
        benchmark.pedantic(ours, setup=before, rounds=rounds)
        return benchmark.stats.stats.data

    setting, benchmark.group = form.setting_for(case, tmp_path), case.name
    try:
        row = case.measure(setting, limits[setting.device.type], timer)
    except NotHereError as error:
        pytest.skip(str(error))
    finally:
        shutil.rmtree(tmp_path)  # checkpoints take gigabytes
    benchmark.extra_info.update(row)
    rows.append(row)
