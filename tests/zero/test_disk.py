"""Frozen weights that stay on disk: what is learnt, what is read, and the faults of disks."""

import json
import os
import resource
import shutil
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import families
import pytest
import torch
import transformers as hf
from models import LLAMA, byte_tokenizer, token_rows, write_rows
from support import cards, formulas, jobs, mixtures, observed, plain, releases

import safetune
from safetune.cluster.topology import topology
from safetune.model.weights import cache as weight_cache
from safetune.recipe.load import load_recipe
from safetune.training.tuner import Tuner
from safetune.zero.disk_reader import Chunk, DiskReader
from safetune.zero.extents import Extent, StampedFile, cut

ROWS = token_rows(18)
BATCH = 9
STEPS = 3
NF4 = {"model": {"quantize": "nf4"}}
FP4 = {"quantize": "fp4", "double_quant": False}
STREAMED = {"memory": {"stream_experts": True}}
SPILL = {"memory": {"host_budget": "0MiB"}}
# By name: the model, and the recipe's sections beside those of `write_job`.
CASES = {
    "dense": ("llama", {}),
    "nf4": ("llama", NF4 | SPILL),
    "experts in nf4": ("wide experts", NF4 | {"adapter": {"expert_r": 2}}),
}
LONG_CASES = {
    "dense experts": ("qwen3_moe", {}),
    "dense experts, streamed": ("qwen3_moe", STREAMED),
    "experts that share scales": ("qwen3_moe", NF4 | STREAMED),
    "experts in fp4": ("qwen3_moe", STREAMED | {"model": FP4}),
    "mxfp4": ("mxfp4", STREAMED),
    "fp8": ("fp8", STREAMED),
    "awq experts": ("awq", STREAMED),
    "from bf16": ("bf16", {}),
    "tied, transposed": ("gpt2", {"model": FP4}),
    "dora": ("llama", NF4 | {"adapter": {"method": "dora"}}),
    "sharded adapters": ("llama", {"zero": {"resident_adapters": False, "prefetch": 3}}),
    "attention spilled": ("llama", {"memory": {"host_budget": "0MiB", "keep_attention": True}}),
    "activations on the device": ("llama", {"memory": {"offload_activations": False}}),
}
RANKS = [pytest.param(1, marks=pytest.mark.long), 3]
IN_THE_CACHE = "from bf16"  # besides those that the recipe quantizes


def write_llama(folder, dtype=torch.float32):
    """Its embedding and head are large enough to be fetched in pieces, and it has several files."""
    torch.manual_seed(0)
    config = hf.LlamaConfig(**LLAMA | {"vocab_size": 1001, "num_hidden_layers": 3})
    hf.LlamaForCausalLM(config).to(dtype).save_pretrained(folder, max_shard_size="200KB")
    byte_tokenizer().save_pretrained(folder)
    return folder


def write_wide_experts(folder):
    """No two of its experts share a scale in 4 bits, as in real models."""
    torch.manual_seed(0)
    sizes = mixtures.QWEN | {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 7}
    hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**sizes)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def write_awq(folder):
    return releases.in_awq(mixtures.write_mixture("qwen3_moe", folder / "dense"), folder / "awq")


@pytest.fixture(scope="module")
def bases(tmp_path_factory, tiny):
    writers = {
        "llama": write_llama,
        "bf16": lambda folder: write_llama(folder, torch.bfloat16),
        "gpt2": lambda folder: Path(tiny("gpt2")),
        "qwen3_moe": lambda folder: mixtures.write_mixture("qwen3_moe", folder),
        "wide experts": write_wide_experts,
        "awq": write_awq,
        "mxfp4": lambda folder: mixtures.in_mxfp4(mixtures.write_mixture("gpt_oss", folder)),
        "fp8": lambda folder: mixtures.in_fp8(mixtures.write_mixture("qwen2_moe", folder)),
    }
    return cache(lambda name: writers[name](tmp_path_factory.mktemp(name)))


def write_job(path, model, rows=ROWS, /, **sections):
    """Write a recipe whose steps each have several tiles of rows."""
    data = write_rows(path.with_suffix(".jsonl"), rows)
    ours = {
        "zero": {"offload_params": "disk"},
        "memory": {"meter": False},
        "data": {"max_length": 34},
        "train": {"steps": STEPS, "global_batch": BATCH, "micro_batch": "auto"},
    }
    merged = {name: ours.get(name, {}) | sections.get(name, {}) for name in ours | sections}
    return jobs.write_recipe(path, model, data, **merged)


def own_cache(recipe):
    return patch.dict(os.environ, SAFETUNE_CACHE=str(Path(recipe).with_suffix(".cache")))


def entries_of(recipe):
    files = Path(recipe).with_suffix(".cache").glob("weights/v1-*/*")
    return sorted(path for path in files if path.suffix != ".lock")


def train_and_count(recipe, *overrides):
    """Train, and return the bytes that this rank read and the entries that it wrote."""
    counts = Counter()
    read_into = StampedFile.read_into
    write = weight_cache.WeightCache._write
    step = Tuner.step

    def counted_read(file, out, offset):
        counts["bytes"] += len(out)
        read_into(file, out, offset)

    def counted_write(*arguments):
        counts["written"] += 1
        write(*arguments)

    def counted_step(tuner, *arguments, **options):
        before = counts["bytes"]
        result = step(tuner, *arguments, **options)
        counts["bytes in steps"] += counts["bytes"] - before
        return result

    with (
        own_cache(recipe),
        patch.object(StampedFile, "read_into", counted_read),
        patch.object(weight_cache.WeightCache, "_write", counted_write),
        patch.object(Tuner, "step", counted_step),
    ):
        run = observed.train(recipe, *overrides)
    if isinstance(run, dict):
        return run
    return {"written": counts["written"], "read": counts["bytes in steps"] / STEPS}


def resume_and_use(recipe):
    """Train in two launches, and then evaluate and generate."""
    with own_cache(recipe):
        jobs.train(recipe, "train.steps=1")
    resumed = train_and_count(recipe)
    jobs.ranks_here().gather(None)
    with own_cache(recipe):
        run = str(Path(recipe).with_suffix(""))
        return resumed | jobs.evaluate(run) | {"answer": jobs.generate(run, "abc")}


def as_separate_jobs(recipe):
    """Have each rank want all of the cache at once, as jobs that know nothing of each other do."""
    with patch.object(weight_cache, "topology", lambda: replace(topology(), local_size=None)):
        return train_and_count(recipe)


@pytest.fixture(scope="module")
def ran(tmp_path_factory, bases):
    @cache
    def launch(ranks, long=False, gpu=False, only=None):
        folder = tmp_path_factory.mktemp("disk")
        calls = {}
        for name, (base, sections) in (LONG_CASES if long else CASES).items():
            recipe = write_job(folder / f"{name}.yaml", bases(base), **sections)
            calls[name] = (as_separate_jobs if name == "nf4" else train_and_count, recipe)
        if not long:
            held_out = write_rows(folder / "held out.jsonl", ROWS[:3])
            sections = NF4 | {"data": {"eval": held_out}}
            recipe = write_job(folder / "used.yaml", bases("llama"), **sections)
            calls["used"] = (resume_and_use, recipe)
            sections = {"objective": {"kind": "dpo"}, "data": {"max_length": 64}} | SPILL
            pairs = formulas.rows_for("dpo")
            recipe = write_job(folder / "dpo.yaml", bases("llama"), pairs, **sections)
            calls["dpo"] = (train_and_count, recipe)
        if only:
            calls = {only: calls[only]}
        return folder, jobs.on_ranks(ranks, folder, calls, gpu)

    return launch


def reference(base, sections):
    if base.name == "awq":
        base = releases.twin_of(base)
    if base.name.startswith("gpt2"):
        options = sections["model"]
        return plain.base_model(base, options["quantize"], options["double_quant"])
    return mixtures.reference(base, sections.get("model"))


def assert_learnt_as_plain_peft(run, base, sections):
    """Returns plain PEFT's trained model."""
    model = mixtures.like_the_run(reference(base, sections), run / "adapter")
    expected = plain.train(model, plain.in_batches(ROWS, BATCH, STEPS), loss=families.summed_loss)
    lines = jobs.metrics(run)
    losses, norms = zip(*expected, strict=True)
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-4)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=1e-3)
    assert plain.distance(plain.adapter_in(run / "adapter"), plain.adapter_of(model)) < 1e-3
    return model


def check(name, folder, results, bases):
    base, sections = (CASES | LONG_CASES)[name]
    assert "error" not in results[name][0], results[name][0]["error"]
    run = folder / name
    assert_learnt_as_plain_peft(run, bases(base), sections)
    observed.check_optimizations(run, {"layer_major"})
    assert observed.plan_of(run)["activations"]["spill"] == (name in ("nf4", "attention spilled"))

    # Each entry is written once, by one of the ranks.
    entries = entries_of(folder / f"{name}.yaml")
    assert bool(entries) == ("model" in sections or name == IN_THE_CACHE)
    assert sum(result["written"] for result in results[name]) == len(entries)
    assert all(result["read"] > 0 for result in results[name])

    streams = sections.get("memory") == STREAMED["memory"]
    if len(results[name]) == 1 and base == "wide experts":
        streams = True
    if name == "experts that share scales":
        streams = False
    gathered = {weight for step in observed.steps_of(run) for weight in step.gathers}
    if "experts" in name or streams:
        assert any(weight.endswith("gate_up_proj") for weight in gathered) != streams


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("name", CASES)
def test_it_learns_what_plain_peft_learns(ran, bases, name, ranks):
    check(name, *ran(ranks), bases)


def test_one_rank_streams_its_experts_and_learns_it_too(ran, bases):
    check("experts in nf4", *ran(1, only="experts in nf4"), bases)


@pytest.mark.long
@pytest.mark.parametrize("name", LONG_CASES)
def test_other_weights_and_layouts_learn_it_too(ran, bases, name):
    check(name, *ran(3, long=True), bases)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_it_learns_the_same_on_cuda_with_no_race(ran, bases, name, ranks):
    folder, results = ran(cards.ranks(ranks), gpu=True)
    check(name, folder, results, bases)
    assert "error" not in results["used"][0] and "error" not in results["dpo"][0]


@pytest.mark.parametrize("ranks", RANKS)
def test_a_step_reads_the_weights_at_most_twice_however_many_rows_it_has(ran, bases, ranks):
    weights = sum(path.stat().st_size for path in bases("llama").glob("*.safetensors"))
    folder, results = ran(ranks)
    assert weights < sum(result["read"] for result in results["dense"]) <= 2.1 * weights
    assert all(len(step.passes) == 1 for step in observed.steps_of(folder / "dense"))

    packed = sum(path.stat().st_size for path in entries_of(folder / "experts in nf4.yaml"))
    weights = packed + 2 * LLAMA["vocab_size"] * 128 * 4  # with the embedding and the head
    assert weights < sum(result["read"] for result in results["experts in nf4"]) <= 2.1 * weights


@pytest.mark.parametrize("ranks", RANKS)
def test_a_run_resumes_evaluates_generates_and_merges(ran, bases, ranks):
    folder, results = ran(ranks)
    result = results["used"][0]
    assert [result["written"] for result in results["used"]] == [0] * ranks
    model = assert_learnt_as_plain_peft(folder / "used", bases("llama"), NF4)
    merged = plain.base_model(safetune.merge(folder / "used", folder / "merged"))
    for other in model, merged:
        assert plain.mean_loss(other, ROWS[:3]) == pytest.approx(result["eval_loss"], rel=1e-4)

    tokenizer = byte_tokenizer()
    prompt = torch.tensor([tokenizer.encode("abc")])
    answer = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :]
    assert result["answer"] == tokenizer.decode(answer, skip_special_tokens=True)


@pytest.mark.parametrize("ranks", RANKS)
def test_dpo_follows_its_formula(ran, bases, ranks):
    folder, results = ran(ranks)
    assert "error" not in results["dpo"][0], results["dpo"][0]["error"]
    start = plain.base_model(bases("llama"))
    model = plain.adapted(plain.base_model(bases("llama")))

    def loss(model, batch):
        return formulas.loss_of(model, start, batch, {"kind": "dpo"})[0], 1

    batches = plain.in_batches(formulas.rows_for("dpo"), BATCH, STEPS)
    expected = plain.train(model, [[batch] for batch in batches], loss=loss)
    found = [(line["loss"], line["grad_norm"]) for line in jobs.metrics(folder / "dpo")]
    assert found == [pytest.approx(step, rel=1e-3) for step in expected]


def test_any_number_of_ranks_writes_the_same_cache(ran):
    def contents(folder):
        entries = entries_of(folder / "experts in nf4.yaml")
        return {path.name: path.read_bytes() for path in entries}

    assert contents(ran(1, only="experts in nf4")[0]) == contents(ran(3)[0])


# Faults


def flip_a_byte(path):
    """Keep its size and its mtime."""
    before = path.stat()
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x40
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "has changed": flip_a_byte,
    "has become shorter": lambda path: os.truncate(path, path.stat().st_size // 2),
    "cannot be read": Path.unlink,
}


def damaged_in_step_2(recipe, fault, path=None):
    """Damage this file and repair it afterwards, or else damage an entry of the cache."""
    step = Tuner.step
    original = path and Path(path).read_bytes()

    def damaging_step(tuner, *arguments, **options):
        if tuner.steps == 1:
            DAMAGE[fault](Path(path or entries_of(recipe)[0]))
        return step(tuner, *arguments, **options)

    with own_cache(recipe), patch.object(Tuner, "step", damaging_step):
        failure = jobs.train(recipe, "train.save_every=1")
    if path:
        Path(path).write_bytes(original)
    return failure | {"steps": len(jobs.metrics(Path(recipe).with_suffix("")))}


def after_damage_between_runs(recipe):
    first, second, third, fourth, *others = entries_of(recipe)[1:]
    flip_a_byte(first)
    os.truncate(second, 10)
    third.unlink()
    twin = next(path for path in others if path.stat().st_size == fourth.stat().st_size)
    shutil.copy(twin, fourth)
    return train_and_count(recipe)


def with_small_files(recipe, owner, function):
    """No file can grow past 500 bytes while this function runs, as on a disk that has filled."""
    owner = {"cache": weight_cache.WeightCache, "tuner": Tuner}[owner]
    real = getattr(owner, function)
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limited(*arguments, **options):
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, hard))
        try:
            return real(*arguments, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))

    with own_cache(recipe), patch.object(owner, function, limited):
        failure = jobs.train(recipe)
    return failure | {"entries": len(entries_of(recipe))}


def with_no_free_space(recipe):
    with own_cache(recipe), patch("shutil.disk_usage", return_value=SimpleNamespace(free=1000)):
        return jobs.train(recipe)


def changed_while_it_is_converted(recipe, path):
    write = weight_cache.WeightCache._write

    def write_after_a_change(*arguments):
        flip_a_byte(Path(path))
        write(*arguments)

    with own_cache(recipe), patch.object(weight_cache.WeightCache, "_write", write_after_a_change):
        failure = jobs.train(recipe)
    return failure | {"entries": len(entries_of(recipe))}


@pytest.fixture(scope="module")
def faults(tmp_path_factory, bases):
    folder = tmp_path_factory.mktemp("disk faults")
    model = shutil.copytree(bases("llama"), folder / "model")
    file = str(min(model.glob("*.safetensors")))
    dense = write_job(folder / "dense.yaml", model)
    nf4 = write_job(folder / "nf4.yaml", model, **NF4)
    full = write_job(folder / "full.yaml", model, **NF4 | SPILL)
    late = write_job(folder / "late.yaml", model, **NF4)
    calls = {fault: (damaged_in_step_2, dense, fault, file) for fault in DAMAGE}
    calls |= {
        "repaired": (train_and_count, dense),
        "cache in a run": (damaged_in_step_2, nf4, "has changed"),
        "cache between runs": (after_damage_between_runs, nf4),
        "no space": (with_no_free_space, full),
        "fills in the cache": (with_small_files, full, "cache", "_write"),
        "fills in a step": (with_small_files, full, "tuner", "step"),
        "while converting": (changed_while_it_is_converted, late, file),
    }
    results = jobs.on_ranks(1, folder, calls)
    return folder, file, {name: by_rank[0] for name, by_rank in results.items()}


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_file_that_is_damaged_in_a_run_stops_it_before_its_next_step(faults, fault):
    _, file, results = faults
    assert results[fault]["error"].startswith(f"{file} {fault}")
    assert results[fault]["steps"] == 1


def test_such_a_run_resumes_once_the_file_is_as_it_was(faults, bases):
    assert_learnt_as_plain_peft(faults[0] / "dense", bases("llama"), {})


def test_damaged_entries_stop_a_run_and_only_they_are_written_again(faults, bases):
    folder, _, results = faults
    assert f"{entries_of(folder / 'nf4.yaml')[0]} has changed" in results["cache in a run"]["error"]
    assert results["cache between runs"]["written"] == 5
    assert_learnt_as_plain_peft(folder / "nf4", bases("llama"), NF4)


def test_a_full_disk_is_one_error_and_leaves_no_part_of_an_entry(faults):
    results = faults[2]
    assert "set SAFETUNE_CACHE to a folder on another disk" in results["no space"]["error"]
    assert results["fills in the cache"]["error"].startswith("The disk is full")
    assert results["fills in the cache"]["entries"] == 0
    assert "full.cache/activations was not written" in results["fills in a step"]["error"]


def test_nothing_is_cached_from_a_checkpoint_that_changes_meanwhile(faults):
    _, file, results = faults
    assert results["while converting"]["error"].startswith(f"{file} has changed")
    assert results["while converting"]["entries"] == 0


# The parts


def test_the_reader_reads_what_is_expected_before_it_is_asked_and_anything_else_then(tmp_path):
    data = torch.randint(256, (12 * 4096,), dtype=torch.uint8)
    path = tmp_path / "data"
    path.write_bytes(data.numpy().tobytes())
    whole = [Extent(StampedFile.as_it_is(path), 0, len(data))]
    starts = range(0, len(data), 4096)
    chunks = [Chunk(list(cut(whole, start, start + 4096)), 4096) for start in starts]
    reader = DiskReader([[3 * 4096]], torch.device("cpu"))
    assert (reader.chunk_bytes, len(reader.buffers)) == (4096, 5)

    def read(index):
        out = torch.empty(4096, dtype=torch.uint8)
        reader.copy(chunks[index], 0, out[:100])
        reader.copy(chunks[index], 100, out[100:])
        assert torch.equal(out, data[starts[index] :][:4096])

    reader.expect(chunks[6:])
    reader.expect(chunks)
    for index in 0, 11, 1, 2, 3:
        read(index)
    for read_ahead in reader._reads.values():
        read_ahead.done.result()
    path.unlink()
    for index in 4, 5, 6:
        read(index)
    with pytest.raises(safetune.SafetuneError, match="cannot be read"):
        read(7)


def test_where_a_pass_turns_round_each_use_of_a_chunk_is_read_ahead_once():
    reader = DiskReader([[4 * 4096]], torch.device("cpu"))
    chunks = [Chunk([], 4096) for _ in range(6)]
    uses = [*chunks, *reversed(chunks)]
    with patch.object(reader, "_start", wraps=reader._start) as start:
        for position, chunk in enumerate(uses):
            if position % 2 == 0:
                reader.expect(uses[position:])
            assert chunk in reader._reads
            reader.copy(chunk, 0, torch.empty(4096, dtype=torch.uint8))
    assert start.call_count == len(uses)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["adapter.method=none"], "no frozen weights to leave on disk"),
        (["adapter.init=pissa"], "cannot stay on disk"),
        (["zero.stage=2"], "needs stage 3"),
        (["zero.offload_params=true", "memory.tokens_per_read=99"], "needs zero.offload_params"),
        (["zero.offload_params=dsik"], "or should be 'disk'"),
    ],
)
def test_what_cannot_work_from_disk_is_refused(tmp_path, overrides, message):
    recipe = tmp_path / "job.yaml"
    values = {"model": {"path": "a/b"}, "data": {"train": "c"}, "zero": {"offload_params": "disk"}}
    recipe.write_text(json.dumps(values))
    with pytest.raises(safetune.UserError, match=message):
        load_recipe(str(recipe), overrides)
