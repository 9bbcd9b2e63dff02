"""Streamed rows: their order, and going on from a checkpoint. The sample rows are model-written."""

import gzip
import json
import threading
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from support.numbered_rows import as_lines, load, names_in, numbered_rows, run_of, write_source

from safetune.data import sources
from safetune.data.readers import files
from safetune.data.streaming import buffers
from safetune.data.streaming.stream import RowStream
from safetune.errors import UserError
from safetune.modalities.scores import ClassEncoder
from safetune.recipe.load import load_recipe

ROWS = numbered_rows("a", 400)
NAMES = [f"a{number}" for number in range(400)]
SEEKING = ("lines.jsonl", "windows.jsonl", "groups.parquet")


@pytest.fixture(autouse=True)
def with_few_first_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(buffers, "FIRST_ROWS_CHECKED", 20)
    monkeypatch.setattr(buffers, "FIRST_ROWS_SPLIT", 40)


def streamed(train, steps=25, **options):
    if options.get("shuffle", True):
        options = {"shuffle_buffer": 48} | options
    return load(train, steps=steps, streaming=True, **options)


def position_after(step, train, **options):
    """Return the position that a checkpoint of this step stores."""
    _, data = streamed(train, **options | {"steps": step})  # so that it reads no further
    data.stream.batch(step)
    return json.loads(json.dumps(data.stream.position()))


def write_as(name):
    """Write `ROWS` in the form that the name stands for, and return the source."""
    path = Path(name)
    lines = as_lines(ROWS)
    table = pyarrow.Table.from_pylist(ROWS)
    if name == "lines.jsonl":
        path.write_text(lines)
    elif name == "windows.jsonl":
        path.write_text(lines.replace("\n", "\r\n\r\n"), encoding="utf-16")
    elif name == "joined.jsonl":  # two rows share a line
        path.write_text(as_lines(ROWS[:150]).rstrip() + as_lines(ROWS[150:]))
    elif name == "array.json":
        path.write_text(json.dumps(ROWS, indent=1))
    elif name == "packed.jsonl.gz":
        path.write_bytes(gzip.compress(lines.encode()))
    elif name == "cells.csv":
        path.write_text("input_ids\n" + "".join(f'"{row["input_ids"]}"\n' for row in ROWS))
    elif name == "groups.parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=70)
    elif name == "batches.arrow":
        pyarrow.feather.write_feather(table, path, chunksize=70)
    elif name == "saved":
        import datasets

        datasets.Dataset(table).save_to_disk(name, num_shards=3)
    else:
        path.mkdir()
        for part, start in enumerate([0, 250]):
            stem = f"train-0000{part}-of-00002"
            if name == "repository":
                pyarrow.parquet.write_table(table.slice(start, 250), path / f"{stem}.parquet")
            else:
                (path / f"{stem}.jsonl").write_text(as_lines(ROWS[start : start + 250]))
    if name.startswith("repository"):
        return {"path": name, "split": "train"}
    return name


@pytest.mark.parametrize(
    "name",
    [
        *SEEKING,
        "joined.jsonl",
        "array.json",
        "packed.jsonl.gz",
        "cells.csv",
        "batches.arrow",
        "folder",
        "saved",
        "repository",
        "repository_of_json",
    ],
)
def test_a_pass_has_each_row_once_and_goes_on_from_a_checkpoint(name):
    source = write_as(name)
    whole = run_of(*streamed(source, steps=30))
    assert sorted(names_in(whole)[:400]) == sorted(NAMES) != names_in(whole)[:400]
    for step in 19, 29:
        recipe, data = streamed(source, steps=30)
        data.stream.resume(position_after(step, source))
        rest = run_of(recipe, data, after=step)
        assert names_in(rest) == names_in(whole[step:])
        assert [row.origin for row in rest[0]] == [row.origin for row in whole[step]]


def test_with_no_shuffle_the_rows_are_those_that_are_not_streamed():
    source = write_as("folder")
    assert names_in(run_of(*streamed(source, shuffle=False))) == NAMES
    assert names_in(run_of(*load(source, shuffle=False))) == NAMES


def test_shares_and_packs_go_on_from_any_step_and_can_go_back():
    train = [
        {"path": write_source("a.jsonl", 300), "share": 0.7},
        {"path": write_source("b.jsonl", 11), "share": 0.3},
    ]
    options = {"packing": True, "steps": 9, "shuffle_buffer": 140}
    whole = run_of(*streamed(train, **options))
    for step in 1, 5, 8:
        recipe, data = streamed(train, **options)
        data.stream.resume(position_after(step, train, **options))
        for _ in range(2):  # as after a reference has scored the rows
            assert names_in(run_of(recipe, data, after=step)) == names_in(whole[step:])
    assert names_in([data.stream.batch(1)]) == names_in(whole[:1])


@pytest.mark.parametrize("name", SEEKING)
def test_going_on_parses_one_buffer_and_not_the_rows_before_it(name, monkeypatch):
    source = write_as(name)
    position = position_after(24, source)
    _, data = streamed(source)
    parsed = []
    read_format = files.DataFile._read_format

    def noting_rows(file, *start):
        for row in read_format(file, *start):
            parsed.append(row.values["input_ids"])
            yield row

    monkeypatch.setattr(files.DataFile, "_read_format", noting_rows)
    data.stream.resume(position)
    numbers = {number for number, row in enumerate(ROWS) if row["input_ids"] in parsed}
    assert numbers - set(range(files.FIRST_ROWS)) == set(range(288, 337))


def test_a_start_opens_only_the_first_file_and_hashes_none(monkeypatch):
    for part in range(30):
        write_source(f"parts/a{part:02}.jsonl", 25, first=25 * part)
    opened = []
    monkeypatch.setattr(files, "file_version", None)
    monkeypatch.setattr(
        sources, "DataFile", lambda path, *more: opened.append(path) or files.DataFile(path, *more)
    )
    streamed("parts")
    assert opened == [Path("parts/a00.jsonl")]


def test_the_next_batch_is_read_unasked_on_another_thread(monkeypatch):
    threads = {}
    was_read = threading.Event()
    read = RowStream.batch

    def noting_threads(stream, number):
        threads[number] = threading.current_thread()
        if number == 2:
            was_read.set()
        return read(stream, number)

    _, data = streamed(write_as("lines.jsonl"))
    monkeypatch.setattr(RowStream, "batch", noting_threads)
    data.stream.batch(1)
    assert was_read.wait(60) and threads[2] is not threading.current_thread()


def test_classes_are_streamed_with_their_numbers():
    rows = [{"text": f"t{n % 40}", "label": ["cold", "warm"][n % 40 < 30]} for n in range(160)]
    Path("classes.jsonl").write_text(as_lines(rows))
    objective = {"kind": "classify", "labels": ["warm", "cold"]}
    recipe, data = streamed("classes.jsonl", steps=10, objective=objective, encoder=ClassEncoder)
    samples = [sample for batch in run_of(recipe, data) for sample in batch]
    assert len(samples) == len(rows)
    for sample in samples:
        assert sample.targets["label"] == (sample.sequences[0].input_ids[0] >= 30)


def test_changed_rows_are_noticed():
    source = write_as("lines.jsonl")
    fingerprint = streamed(source)[1].fingerprint
    position = position_after(24, source)
    changed = list(ROWS)
    changed[300], changed[304] = changed[304], changed[300]
    Path(source).write_text(as_lines(changed))
    with pytest.raises(UserError, match="at which the stream stopped have changed"):
        streamed(source)[1].stream.resume(position)
    Path(source).write_text(as_lines(ROWS[:-1]))
    assert streamed(source)[1].fingerprint != fingerprint


def test_held_out_rows_are_never_trained_on():
    Path("twice.jsonl").write_text(as_lines(ROWS[:100] * 2))
    Path("test.jsonl").write_text(as_lines(ROWS[90:95]))
    recipe, data = streamed("twice.jsonl", eval=10.0, test="test.jsonl")
    held_out = set(names_in([data.eval, data.test]))
    assert len(held_out) == 15
    assert set(names_in(run_of(recipe, data))) == set(NAMES[:100]) - held_out


def test_a_later_bad_row_is_named_or_counted(capsys):
    rows = [*ROWS[:200], {"input_ids": "none"}, *numbered_rows("b", 2, padding=80), *ROWS[200:]]
    Path("late.jsonl").write_text(as_lines(rows))
    with pytest.raises(UserError, match=r"late\.jsonl line 201: .*data\.bad_rows: skip"):
        run_of(*streamed("late.jsonl"))
    recipe, data = streamed("late.jsonl", bad_rows="skip")
    assert sorted(names_in(run_of(recipe, data))) == sorted(NAMES)
    assert data.stream.left_out == 3
    assert "over 40 tokens (first: late.jsonl line 20" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.epochs=2"], "train.steps"),
        (["data.train={path: a, weight: 2}"], "Give shares instead"),
        (["data.max_rows=5"], "Remove max_rows"),
        (["data.streaming=false", "data.shuffle_buffer=5"], "shuffle_buffer needs"),
        (["objective.kind=classify"], "objective.labels"),
        (["train.epochs=1", "federated={clients: 2, rounds: 1, local_steps: 1}"], "federated"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_recipe("quickstart", ["data.streaming=true", "train.steps=5", *overrides])
