import math
import subprocess
import sys
from datetime import date, timedelta

import pytest
import torch

from subgd_fast.validation import rivers

from ..helpers import ROOT

SHARED = ROOT.parent / "shared" / "data"
HEADER = "Year Mnth Day Hr dayl(s) prcp(mm/day) srad(W/m2) swe(mm) tmax(C) tmin(C) vp(Pa)"


def write_basin(folder, gauge="01000000", days=800):
    """Rain of 10 mm on day 400 alone; 100 ft³/s from day 2 on, but unmeasured on day 399."""
    dates = [f"{date(1980, 1, 1) + timedelta(i):%Y %m %d}" for i in range(days)]
    weather = [f"{d} 12\t1\t{10 * (i == 400)}\t200\t0\t12\t2\t500" for i, d in enumerate(dates)]
    flows = [f"{gauge} {d} {'-999.00 M' if i == 399 else '100.00 A'}" for i, d in enumerate(dates)]
    forcing = folder / f"{gauge}_lump_cida_forcing_leap.txt"
    forcing.write_text("\n".join(["  45.06", " 318.00", " 100000000", HEADER, *weather]))
    (folder / f"{gauge}_streamflow_qc.txt").write_text("\n".join(flows[2:]))
    return forcing


def test_a_basin_becomes_a_task(tmp_path):
    write_basin(tmp_path)
    ((inputs, targets),) = rivers.read_basins(tmp_path)
    assert len(inputs) == 800 - 365 - 1
    assert targets.unique().tolist() == pytest.approx([math.log(2.446576 + 0.05)])
    # Day 400 is row 34. The columns: today's rain, yesterday's, and its two-day average.
    expected = torch.tensor([[0, 0, 0], [10, 0, 5], [0, 10, 2.5]])
    torch.testing.assert_close(inputs[33:36, :3], expected)
    assert float(inputs[0, 12]) == pytest.approx(7)


def test_bad_folders_are_refused(tmp_path):
    with pytest.raises(ValueError, match="0 usable basins"):
        rivers.read_basins(tmp_path)
    forcing = write_basin(tmp_path)
    lines = forcing.read_text().splitlines()
    for broken in (lines[:9] + lines[10:], [*lines[:-1], lines[-1][:15]], lines[1:]):
        forcing.write_text("\n".join(broken))
        with pytest.raises(ValueError, match=f"{forcing.name} is no CAMELS forcing file"):
            rivers.read_basins(tmp_path)


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        ("forcing", " 100000000", "0", "its area is 0"),
        ("forcing", "01 03 12\t1\t0", "01 03 12\t1\tnan", "line 7: 'nan' is not finite"),
        ("forcing", "tmax(C)", "tmax(F)", r"lacks 'tmax\(c\)'"),
        ("streamflow", "1980 01 04 100", "1980 01 03 200", "line 2: that day has another flow"),
        ("streamflow", "1980 01 04 100.00", "1980 01 04", "line 2: expected a gauge"),
    ],
)
def test_the_fault_in_a_file_is_named(tmp_path, kind, old, new, message):
    write_basin(tmp_path, days=9)
    (file,) = tmp_path.glob(f"*{kind}*")
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"{file.name}.*{message}"):
        rivers.read_basins(tmp_path)


def test_hidden_files_and_basins_without_flows_are_passed_over(tmp_path, capsys):
    for file in (write_basin(tmp_path), *tmp_path.glob("*streamflow*")):
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\x16\7")
    write_basin(tmp_path, "02000000", days=9)
    (tmp_path / "02000000_streamflow_qc.txt").unlink()
    assert len(rivers.read_basins(tmp_path)) == 1
    assert "there is no 02000000_streamflow_qc.txt" in capsys.readouterr().err


def test_held_out_basins_are_standardized_by_the_known_ones():
    generator = torch.Generator().manual_seed(0)
    basins = [
        (i + torch.randn(50, 2, generator=generator), torch.full((50, 1), 2.0**i)) for i in range(5)
    ]
    known, held_out = rivers.split(basins, 3, generator)
    assert (len(known), len(held_out)) == (3, 2)
    for part in rivers.pooled(known):
        torch.testing.assert_close(part.mean(0), torch.zeros(part.shape[1]))
        torch.testing.assert_close(part.std(0), torch.ones(part.shape[1]))
    (support, _), (query, _) = rivers.episode(held_out[0], 5, 45, generator)
    assert len(support) == 5
    assert len(torch.cat([support, query]).unique(dim=0)) == 50


needs_camels = pytest.mark.skipif(
    not SHARED.is_dir(), reason=f"there is no CAMELS data in {SHARED}"
)


@needs_camels
def test_the_published_files():
    ((_, targets),) = rivers.read_basins(SHARED / "camels" / "published")
    assert len(targets) > 12000
    assert 1.5 < float(targets.exp().mean()) < 2.5  # mm a day, as in New England


@pytest.mark.slow
@needs_camels
def test_subgd_beats_sgd_on_held_out_rivers(tmp_path):
    subprocess.run([sys.executable, SHARED / "unpack.py", "camels", tmp_path], check=True)
    command = [sys.executable, ROOT / "examples" / "rivers.py", tmp_path]
    for line in subprocess.check_output(command, text=True).splitlines()[-2:]:
        _, unadapted, sgd, subgd = map(float, line.split())
        assert subgd < sgd < unadapted
