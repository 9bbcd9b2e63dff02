"""Progress in a log, on a clock that the test sets."""

import time

import pytest
import tqdm

from safetune.cluster.progress import progress_bar


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(tqdm.std, "time", lambda: now[0])
    monkeypatch.setenv("RANK", "0")
    return now


def test_a_log_gets_a_whole_line_after_a_second_and_then_each_half_minute(clock, capsys):
    for _ in progress_bar("Scoring", "batches", range(70)):
        clock[0] += 1
    said = capsys.readouterr().err
    assert [line.split()[2] for line in said.splitlines()] == ["1/70", "31/70", "61/70"]
    assert "\r" not in said


def test_quick_work_and_other_ranks_are_silent(clock, capsys, monkeypatch):
    assert list(progress_bar("Scoring", "batches", range(3))) == [0, 1, 2]
    progress_bar("Planning", "rehearsals", is_always_slow=True).close()
    monkeypatch.setenv("RANK", "1")
    progress_bar("Loading", "tensors", is_always_slow=True).close()
    assert capsys.readouterr().err == "Planning...\n"
