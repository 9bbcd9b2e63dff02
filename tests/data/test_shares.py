"""Mixing sources by their shares. The sample rows are model-written."""

import json
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from support.numbered_rows import load, names_in, run_of, write_source

from safetune.data.mixture import turns
from safetune.data.preview import preview
from safetune.errors import UserError
from safetune.recipe.load import load_recipe
from safetune.recipe.versions import stored_settings

STRETCH = 200


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sources_of(sizes, shares):
    return [
        {"path": write_source(f"{letter}.jsonl", size), "share": share}
        for letter, size, share in zip("abcd", sizes, shares, strict=False)
    ]


@pytest.mark.parametrize(
    "options",
    [{}, {"packing": True}, {"streaming": True}, {"streaming": True, "packing": True}],
    ids=str,
)
@pytest.mark.parametrize("sizes", [(13, 300), (300, 13)], ids=str)
def test_every_stretch_has_the_shares_and_no_row_repeats_early(sizes, options):
    steps = 7 if options.get("packing") else 35
    recipe, data = load(sources_of(sizes, [0.7, 0.3]), steps=steps, **options)
    names = names_in(run_of(recipe, data))
    assert len(names) > sum(sizes)

    from_first = np.cumsum([0] + [name[0] == "a" for name in names])
    assert set(from_first[STRETCH:] - from_first[:-STRETCH]) == {140}
    for letter, size in zip("ab", sizes, strict=True):
        drawn = [name for name in names if name[0] == letter]
        passes = [drawn[start : start + size] for start in range(0, len(drawn), size)]
        assert all(len(set(rows)) == len(rows) for rows in passes)
        assert passes[0] != sorted(passes[0])
        assert len(passes) == 1 or passes[1] != passes[0][: len(passes[1])]


def test_any_place_of_a_mixture_is_found_without_those_before_it():
    shares = [0.5, 0.31, 0.189, 0.001]
    due = []
    for source, share in enumerate(shares):
        due += [(Fraction(2 * k + 1, 2) / Fraction(str(share)), source, k) for k in range(1600)]
    due.sort()
    for start in 0, 1, 3, 499, 500, 2987:
        sources, ordinals = turns(shares, start, start + 13)
        expected = [(source, k) for _, source, k in due[start : start + 13]]
        assert list(zip(sources, ordinals, strict=True)) == expected


@pytest.mark.parametrize("packing", [False, True])
def test_a_step_of_a_later_epoch_needs_no_earlier_step(packing):
    sources = sources_of([40, 9], [0.25, 0.75])
    whole = run_of(*load(sources, steps=12, packing=packing))
    rest = run_of(*load(sources, steps=12, packing=packing), after=9)
    assert names_in(rest) == names_in(whole[9:])


def test_with_no_shuffle_each_source_keeps_its_order():
    recipe, data = load(sources_of([3, 2], [0.5, 0.5]), steps=2, shuffle=False)
    assert names_in(run_of(recipe, data)) == [
        "a0",
        "b0",
        "a1",
        "b1",
        "a2",
        "b0",
        "a0",
        "b1",
        "a1",
        "b0",
    ]


def test_preview_shows_the_mixture_and_each_source(capsys):
    _, data = load(sources_of([20, 180], [0.7, 0.3]), epochs=2)
    preview(data, data.train.tokenized.encoder.tokenizer, None, as_json=True)
    printed = capsys.readouterr()
    first_tokens = Counter(json.loads(line)["input_ids"][0] for line in printed.out.splitlines())
    assert sorted(first_tokens.values()) == [60, 140]
    tokens = sum(5 + number % 4 for number in range(20))
    assert (
        f"a.jsonl has 20 rows and {tokens} tokens. It gives 70.0% of the run's rows, so each is "
        "seen 14.00 times."
    ) in printed.err
    assert "30.0% of the run's rows, so each is seen 0.67 times" in printed.err


def test_other_shares_are_other_data():
    fingerprints = {
        load(sources_of([9, 9], shares))[1].fingerprint for shares in ([0.7, 0.3], [0.3, 0.7])
    }
    assert len(fingerprints) == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=[{path: a, share: 0.7}, b]", "b has no share"),
        ("data.train=[{path: a, share: 0.6}, {path: b, share: 0.2}]", "Write 0.75, 0.25"),
        ("data.train=[{path: a, share: 70}, {path: b, share: 30}]", "Write 0.7, 0.3"),
        ("data.train={path: a, share: 1, weight: 2}", "a share and a weight"),
    ],
)
def test_shares_that_are_no_mixture_are_refused(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("quickstart", [override])


def test_a_share_needs_training_rows():
    sources = sources_of([9, 9], [0.5, 0.5])
    with pytest.raises(UserError, match="cannot have a weight or a share"):
        load(sources, eval=sources[:1])
    sources[1]["path"] = write_source("b.jsonl", 9, padding=80)
    with pytest.raises(UserError, match=r"b\.jsonl has a share, but each of its rows"):
        load(sources, too_long="drop")


def test_a_run_from_before_shares_has_the_same_test_source():
    now = load_recipe("quickstart", ["data.test=[{path: t.csv, encoding: cp1251}]"])
    [source] = now.value("data.test")
    stored = {key: value for key, value in source.items() if key != "share"}
    assert stored_settings({"settings": {"data.test": [stored]}})["data.test"] == [source]
