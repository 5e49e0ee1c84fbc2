import datetime as dt
import io
import itertools
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from gatework.cells import lstm
from gatework.cli.main import main
from gatework.online.watcher import Watcher

TIMES = [dt.datetime(2024, 3, 13) + dt.timedelta(hours=hour) for hour in range(400)]
VALUES = np.round(5000 + 900 * np.sin(np.arange(400) / 2) + np.random.default_rng(0).normal(0, 20, 400), 2)
LINES = [f"{time},{value:.2f}\n" for time, value in zip(TIMES, VALUES, strict=True)]
HEADER = "time,load\n"


@pytest.fixture
def watch(tmp_path, capsys):
    def run(lines, *flags, header=HEADER, status=0):
        path = tmp_path / "rows.csv"
        path.write_text(header + "".join(lines), encoding="utf-8")
        assert main(["watch", str(path), "--target", "load", *map(str, flags)]) == status
        out, notes = capsys.readouterr()
        return pd.read_csv(io.StringIO(out)) if out else None, notes

    return run


def errors(table, target="load"):
    """Over the second half: ours, and the last value's."""
    half = len(table) // 2
    return (table[target] - table.prediction)[half:].abs().mean(), table[target].diff()[half:].abs().mean()


def test_it_learns_a_series_on_its_own_scale(watch):
    table, notes = watch(LINES)
    assert list(table) == ["time", "load", "prediction", "surprise"]
    np.testing.assert_array_equal(table.load, VALUES)
    ours, last_value = errors(table)
    assert ours < 0.3 * last_value
    assert "for the last value" in notes
    tiny = watch([f"{time},{value * 1e-9}\n" for time, value in zip(TIMES, VALUES, strict=True)])[0]
    np.testing.assert_allclose(tiny.prediction * 1e9, table.prediction, rtol=1e-4)


def test_a_spike_is_not_foreseen_and_is_the_one_great_surprise(watch):
    clean, spiked = watch(LINES)[0], watch([*LINES[:300], f"{TIMES[300]},90000\n", *LINES[301:]])[0]
    np.testing.assert_array_equal(spiked.prediction[:301], clean.prediction[:301])
    assert spiked.surprise[300] > 10 * spiked.surprise.drop(300).max()
    assert (spiked.load - spiked.prediction)[320:].abs().mean() < 100


def test_a_constant_series_then_a_jump(watch):
    table = watch(["7\n"] * 50 + ["9\n"] * 5, header="load\n")[0]
    assert list(table.row) == list(range(1, 56))
    assert (table.surprise[1:50] == 0).all()
    assert table.surprise.idxmax() == 50


def test_the_scales_recover_from_a_long_flat_run():
    watcher = Watcher.start(lstm, 1, 32, None, 0)
    predictions, surprises = np.array([watcher.see([v]) for v in [*VALUES, *[5000.0] * 12_000, *VALUES]])[-200:].T
    assert np.abs(predictions - VALUES[-200:]).mean() < np.abs(np.diff(VALUES)).mean()
    assert np.median(surprises) < 5


def test_another_column_is_read_up_to_the_row_before(watch):
    noise = np.random.default_rng(0).normal(size=1501)
    lines = [f"{now},{ahead}\n" for now, ahead in itertools.pairwise(noise)]
    alone, helped = (errors(watch(lines, *flags, header="load,hint\n")[0])[0] for flags in ([], ["--past", "hint"]))
    assert helped < 0.3 * alone


def test_gaps_and_bad_rows_get_a_note_and_stop_nothing(watch):
    lines = list(LINES)
    for row, cell in {50: "", 60: "oops", 70: "1,2,3", 80: "1e999", 90: '"12', 95: "-200", 96: "x" * 200_000}.items():
        lines[row] = f"{TIMES[row]},{cell}\n"
    lines[90], lines[100:105] = '"broken\n', ["\n", HEADER]
    table, notes = watch([*lines, "Total,123456\n"], "--missing", "-200")
    assert len(table) == 394
    assert list(np.flatnonzero(table.load.isna())) == [50, 60, 70, 80, 94, 95]
    assert table.prediction[1:].notna().all()
    for note in ("Line 52: 'load' has no", "Line 62: 'oops'", "more than 2 cells", "gap of 5 steps", "'Total' is not"):
        assert note in notes
    ours, last_value = errors(table)
    assert ours < 0.3 * last_value


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("\ufeffPlant;4\n\nTime; LOAD \n", lambda t, v: f"{t:%d.%m.%Y %H:%M};{str(v).replace('.', ',')}\r\n"),
        ("site\tload\twhen\n", lambda t, v: f"load\t{v:.2f} kW\t{t:%b %d, %Y %I:%M %p}\n"),
        ('"Date","Time","load",\n', lambda t, v: f'{t:%m/%d/%y},{t:%H:%M},"${v:,.2f}",\n,,,\n'),
        ("ts|load\n", lambda t, v: f"{(t - TIMES[0]).total_seconds()}|{v:.5e}\n"),
    ],
    ids=["german", "units", "american", "seconds"],
)  # fmt: skip
def test_other_spellings_give_the_same_result(watch, header, line):
    kept = [*range(40), *range(43, 80)]
    table, notes = watch([line(TIMES[row], VALUES[row]) for row in kept], header=header)
    pd.testing.assert_frame_equal(table.iloc[:, 1:], watch([LINES[row] for row in kept])[0].iloc[:, 1:])
    assert "gap of 3 steps" in notes


def test_what_reads_two_ways_is_named_with_its_flag(watch):
    lines = ['01/02/2024,"1,234"\n', '02/03/2024,"1,250"\n']
    notes = watch(lines, status=2)[1]
    assert "--decimal" in notes
    assert "--date-format" in notes
    assert list(watch(lines, "--decimal", ",", "--date-format", "day-first")[0].load) == [1.234, 1.25]


@pytest.mark.parametrize(("start", "header"), [(150, HEADER), (150, ""), (0, HEADER), (140, HEADER)])
def test_a_restart_goes_on_exactly(watch, tmp_path, start, header):
    state = tmp_path / "state"
    first = watch(LINES[:150], "--state", state)[0]
    second, notes = watch(LINES[start:], "--state", state, header=header)
    pd.testing.assert_frame_equal(pd.concat([first, second], ignore_index=True), watch(LINES)[0])
    assert (f"Passed over {150 - start} rows" in notes) == (start < 150)


@pytest.mark.parametrize(("stop", "start"), [(21, 0), (22, 0), (30, 0), (20, 20), (21, 21)])
def test_a_restart_beside_times_that_cannot_be_read(watch, tmp_path, stop, start):
    lines, state = [*LINES[:20], "99:99,5000\n", "99:99,5100\n", *LINES[22:40]], tmp_path / "state"
    runs = [watch(part, "--state", state)[0] for part in (lines[:stop], lines[start:])]
    pd.testing.assert_frame_equal(pd.concat(runs, ignore_index=True), watch(lines)[0])


@pytest.mark.parametrize(
    ("lines", "flags", "header", "message"),
    [
        (LINES, [], "time,power\n", "no column 'load'. The columns are 'time', 'power'"),
        (LINES, ["--past", "wind"], HEADER, "no column 'wind'"),
        (LINES, [], "load,load\n", "2 columns are called"),
        (LINES[::-1], [], HEADER, "oldest row first"),
        ([], [], "", "empty"),
        ([], [], HEADER, "no row has a number"),
        (LINES, ["--cell", "lstn"], HEADER, "no cell 'lstn'"),
        (LINES, ["--encoding", "klingon"], HEADER, "klingon"),
    ],
)
def test_bad_input_is_refused(watch, lines, flags, header, message):
    assert message in watch(lines, *flags, header=header, status=2)[1]


def test_a_state_that_does_not_fit_is_refused_and_kept(watch, tmp_path):
    state = tmp_path / "state"
    watch(LINES[:9], "--state", state)
    saved = state.read_bytes()
    assert "has learnt from 'load'" in watch(LINES, "--state", state, "--past", "time", status=2)[1]
    assert state.read_bytes() == saved
    state.write_bytes(saved[:-4])
    assert "cut short" in watch(LINES, "--state", state, status=2)[1]


@pytest.mark.skipif(sys.platform == "win32", reason="there is no SIGTERM to catch")
def test_a_pipe_is_answered_line_by_line_and_termination_saves(watch, tmp_path):
    state = tmp_path / "state"
    command = [sys.executable, "-m", "gatework", "watch", "-", "--target", "load", "--state", state]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        process.stdin.write(HEADER + LINES[0])
        answers = [process.stdout.readline(), process.stdout.readline()]
        for line in LINES[1:20]:
            process.stdin.write(line)
            answers.append(process.stdout.readline())
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    both = pd.concat([pd.read_csv(io.StringIO("".join(answers))), watch(LINES, "--state", state)[0]], ignore_index=True)
    pd.testing.assert_frame_equal(both, watch(LINES)[0])


def test_it_beats_the_last_value_on_the_taxi_series(real_data, capsys):
    assert main(["watch", str(real_data / "forecasting" / "nyc_taxi.csv"), "--target", "value"]) == 0
    ours, last_value = errors(pd.read_csv(io.StringIO(capsys.readouterr().out)), "value")
    assert ours < 0.7 * last_value
