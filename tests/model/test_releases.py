"""GPTQ, AWQ and compressed-tensors releases give the values of their dense twins, and train so."""

import contextlib
import io
import json
import shutil
from dataclasses import replace
from functools import cache, partial

import peft
import pytest
import torch
import transformers as hf
from models import GPT2, LLAMA, byte_tokenizer, token_rows, write_rows
from safetensors.torch import load_file, save_file
from support import jobs, mixtures, plain, releases, watched
from support.releases import in_awq, in_compressed, in_gptq, scheme, twin_of

import safetune
from safetune import UserError
from safetune.cluster.device import CPU
from safetune.cluster.gpus import gpu_ranks
from safetune.model.base import open_base
from safetune.model.on_disk import DiskWeight
from safetune.model.weights.formats import integers, supported
from safetune.model.weights.formats.protocol import QuantizedTensor
from safetune.model.weights.sources import find_sources
from safetune.recipe.load import load_recipe
from safetune.recipe.schema import Recipe
from safetune.results import gguf
from safetune.sizing.child import plan_in_child
from safetune.sizing.depth import scaling_of
from safetune.zero.extents import Extent, StampedFile

SIZES = LLAMA | {"hidden_size": 32, "intermediate_size": 80}
EXPERTS = {"moe_intermediate_size": 48, "num_experts": 5, "num_experts_per_tok": 2}
TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
TOWER |= {"out_hidden_size": 32, "deepstack_visual_indexes": [], "num_position_embeddings": 4}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)),
    "odd llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)),
    "qwen2": lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**SIZES, tie_word_embeddings=True)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2 | {"n_embd": 40})),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, num_local_experts=5)),
    "qwen3_moe": lambda: hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**SIZES, **EXPERTS)),
    "qwen2_vl": lambda: hf.Qwen2_5_VLForConditionalGeneration(
        hf.Qwen2_5_VLConfig(text_config=SIZES, vision_config=TOWER)
    ),
    "qwen3_vl_moe": lambda: hf.Qwen3VLMoeForConditionalGeneration(
        hf.Qwen3VLMoeConfig(text_config=SIZES | EXPERTS | {"head_dim": 8}, vision_config=TOWER)
    ),
    "llama4": lambda: hf.Llama4ForCausalLM(
        hf.Llama4TextConfig(**SIZES, intermediate_size_mlp=48, num_local_experts=3, head_dim=8)
    ),
}

PACKED = "pack-quantized"
INT4 = partial(scheme, PACKED, num_bits=4, group_size=16)
INT8 = partial(scheme, "int-quantized", num_bits=8)
FP8 = partial(scheme, "float-quantized", type="float")
NVFP4 = partial(
    scheme, "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16
)
BY_GPTQMODEL = {"quantizer": ["gptqmodel:4.2.5"]}
EXCEPTIONS = {r"-:.*\.0\..*o_proj": {}, r"+:.*down_proj": {"bits": 8, "group_size": 32}}


def gptq(**settings):
    return partial(in_gptq, **settings)


def compressed(*schemes, **options):
    return lambda dense, release: in_compressed(dense, release, *schemes, **options)


def then(write, change):
    return lambda dense, release: change(write(dense, release))


def apart(write, **options):
    """Write a release of a model whose stacks of experts the quantizer first took apart."""

    def write_apart(dense, release):
        copy = shutil.copytree(dense, f"{release}-apart")
        write(releases.take_experts_apart(type(release)(copy), **options), release)
        # transformers loads the twin only with stacks, and these are in the model's own order.
        twin = load_file(twin_of(release) / "model.safetensors")
        stacks = {}
        for key in sorted((key for key in twin if ".experts." in key), key=str):
            path, _, rest = key.partition(".experts.")
            name = "down_proj" if "down" in rest else "gate_up_proj"
            stacks.setdefault(f"{path}.experts.{name}", []).append(twin.pop(key))
        shapes = load_file(dense / "model.safetensors")
        for key, matrices in stacks.items():
            stack = torch.cat(matrices).unflatten(0, (len(shapes[key]), -1))
            twin[key] = stack.mT.contiguous() if options.get("transposed") else stack
        save_file(twin, twin_of(release) / "model.safetensors", {"format": "pt"})
        return release

    return write_apart


# By name: the family, how the release is written, and how many of its tensors stay quantized.
RELEASES = {
    "gptq": ("qwen2", gptq(), 14),
    "gptq symmetric": ("llama", gptq(sym=True, group_size=32), 14),
    "gptq version 2": ("llama", gptq(checkpoint_format="gptq_v2", desc_act=True), 14),
    "gptq by GPTQModel": ("llama", gptq(meta=BY_GPTQMODEL, dynamic=EXCEPTIONS), 13),
    "gptq in 8 bits": ("llama", gptq(bits=8, desc_act=True, group_size=32), 14),
    "gptq with no groups": ("llama", gptq(group_size=-1, desc_act=True), 14),
    "gptq by AutoGPTQ": ("llama", then(gptq(desc_act=True), releases.as_autogptq_saved_it), 14),
    "gptq in Conv1D": ("gpt2", gptq(), 0),
    "gptq experts": ("mixtral", gptq(desc_act=True), 12),
    "gptq with a tower": ("qwen2_vl", gptq(dynamic={r"-:model\.layers\.1\.": {}}), 7),
    "awq": ("qwen2", in_awq, 14),
    "awq by the first AutoAWQ": ("llama", then(in_awq, releases.as_first_autoawq_saved_it), 14),
    "awq experts": ("qwen3_moe", partial(in_awq, modules_to_not_convert=["o_proj"]), 10),
    "awq experts apart": ("qwen3_vl_moe", apart(in_awq), 12),
    "awq fused experts": ("qwen3_vl_moe", apart(in_awq, fused=True), 12),
    "int4": ("llama", compressed(INT4(), dtype=torch.bfloat16), 14),
    "int4 asymmetric": ("mixtral", compressed(INT4(symmetric=False)), 12),
    "int4 reordered": ("qwen3_moe", releases.in_reordered_compressed, 12),
    "int4 in odd sizes": (
        "odd llama",
        compressed(scheme(PACKED, num_bits=4, strategy="channel", symmetric=False), ignore=()),
        15,
    ),
    "int4 a byte each": ("llama", compressed(INT8(num_bits=4, group_size=16)), 14),
    "int4 in Llama 4": ("llama4", apart(compressed(INT4()), transposed=True), 14),
    "int8 packed": ("llama", compressed(INT4(num_bits=8, symmetric=False)), 14),
    "int8": ("odd llama", compressed(INT8(strategy="channel", symmetric=False)), 14),
    "int8 by tensor": ("mixtral", compressed(INT8(strategy="tensor", symmetric=False)), 12),
    "fp8 by tensor": ("qwen3_moe", compressed(FP8(activations={"type": "float"})), 12),
    "fp8 by channel": ("llama", compressed(FP8(strategy="channel"), dtype=torch.bfloat16), 14),
    "fp8 by block": ("mixtral", compressed(FP8(strategy="block", block_structure=[32, 16])), 12),
    "nvfp4": ("qwen3_moe", compressed(NVFP4()), 12),
    "mixed": (
        "llama",
        compressed(
            INT4(symmetric=False),
            NVFP4(targets=["re:.*(gate|up)_proj"]),
            FP8(targets=["re:.*down_proj"], strategy="channel"),
            INT8(targets=["model.layers.1.mlp.down_proj"], strategy="channel"),
            ignore=["lm_head", r"re:model\.layers\.0\..*[kv]_proj"],
        ),
        12,
    ),
    "int4 with a tower": (
        "qwen2_vl",
        compressed(INT4(), ignore=["lm_head", "re:visual.*", "model.layers.0.mlp.up_proj"]),
        13,
    ),
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A function that returns the folder of one of `RELEASES`."""
    folder = tmp_path_factory.mktemp("releases")

    @cache
    def dense(family):
        torch.manual_seed(0)
        model = MODELS[family]()
        for parameter in model.parameters():
            if parameter.dim() != 2:
                parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder / family, save_original_format=family != "qwen3_vl_moe")
        byte_tokenizer().save_pretrained(folder / family)
        return folder / family

    @cache
    def written(name):
        family, write, _ = RELEASES[name]
        return write(dense(family), folder / name)

    return written


def recipe_for(folder, **model):
    model = {"path": str(folder), "dtype": "fp32"} | model
    return Recipe.model_validate({"model": model, "data": {"train": "rows.jsonl"}})


def sources_of(folder):
    """Return the skeleton of the model in `folder`, and its tensors. None may be left over."""
    recipe = recipe_for(folder)
    base = open_base(recipe.model)
    assert supported.adopt_quantization(recipe, base.config) == recipe
    model = base.skeleton()
    return model, find_sources(base, model, seed=0, say=pytest.fail)


def quantized_among(sources):
    return {name: item for name, item in sources.items() if isinstance(item, QuantizedTensor)}


@pytest.mark.parametrize("name", RELEASES)
def test_it_dequantizes_exactly_and_is_planned_at_its_size(release, name, monkeypatch):
    model, sources = sources_of(release(name))
    twin = sources_of(twin_of(release(name)))[1]
    for key, stored in sources.items():
        expected = twin[key].whole()
        assert torch.equal(stored.whole(), expected), key
        start = stored.numel // 3  # as the second of three ranks reads it
        assert torch.equal(stored.read(start, 2 * start), expected.flatten()[start : 2 * start])

    quantized = quantized_among(sources)
    assert len(quantized) == RELEASES[name][2]
    monkeypatch.setattr(integers, "VALUES_AT_ONCE_ON_A_CPU", 1000)  # so that most take several
    for key, stored in quantized.items():
        data = stored.layout_bytes().whole().clone()
        expected = twin[key].whole()
        for dtype in torch.float32, torch.bfloat16, torch.float16:
            layout = replace(stored.layout, dtype=dtype)
            assert torch.equal(layout.dequantize(data), expected.to(dtype)), key
        assert torch.equal(stored.dense_for_merge(torch.float32), expected)
        if expected.dim() == 3:
            for experts in slice(1, 3), torch.tensor([4, 0]):
                assert torch.equal(stored.layout.dequantize(data, experts), expected[experts])

    # Training holds the head dense, and Llama 4's experts too.
    planned = quantized_among(supported.zeros_for_plan(model))
    planned = {key: item for key, item in planned.items() if ".feed_forward.experts" not in key}
    quantized.pop("lm_head.weight", None)
    assert planned.keys() == quantized.keys()
    if name != "int4":  # whose scales are in bf16, where a plan in fp32 allows for fp32
        for key, stored in quantized.items():
            assert planned[key].layout.nbytes == stored.layout.nbytes, key


def bytes_in(extent):
    data = bytearray(extent.nbytes)
    extent.file.read_into(memoryview(data), extent.offset)
    return data


@pytest.mark.parametrize("name", ["gptq experts", "awq", "int8 by tensor", "fp8 by channel"])
def test_on_disk_only_scales_in_another_dtype_and_padding_need_the_cache(release, tmp_path, name):
    cached_bytes = 0
    for key, stored in quantized_among(sources_of(release(name))[1]).items():
        weight = DiskWeight(key, stored, torch.uint8, stored.layout)
        converted = b"".join(part.numpy().tobytes() for part in weight.converted(CPU))
        (tmp_path / key).write_bytes(converted)
        entry = Extent(StampedFile.as_it_is(tmp_path / key), 0, len(converted))
        read = b"".join(map(bytes_in, weight.extents([entry])))
        assert read == stored.layout_bytes().whole().numpy().tobytes(), key
        cached_bytes += len(converted)

    padding = 3 * 2 * (4 + 5 * 3)  # after each matrix's one zero point
    scales = 4 * 2 * sum(len(rows) for rows in projections_of_a_block(release(name)))
    assert cached_bytes == {"int8 by tensor": padding, "fp8 by channel": scales}.get(name, 0)


def projections_of_a_block(folder):
    tensors = load_file(twin_of(folder) / "model.safetensors")
    return [tensors[key] for key in tensors if ".0." in key and key.endswith("proj.weight")]


def test_a_layer_takes_no_more_bytes_than_in_its_file(release):
    stored = load_file(release("awq") / "model.safetensors")
    path = "model.layers.0.mlp.up_proj"
    in_file = sum(tensor.nbytes for key, tensor in stored.items() if key.startswith(path))
    assert sources_of(release("awq"))[1][f"{path}.weight"].layout.nbytes == in_file


GPTQ = {"quant_method": "gptq", "bits": 4}
AWQ = {"quant_method": "awq"}


def ct(*schemes, **more):
    groups = {f"group_{index}": values for index, values in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | more


ONLINE = {"config_groups": {"u": {"type": "hadamard", "apply": [{"location": "input"}]}}}
UNREADABLE = {
    "GPTQ in 3 bits": GPTQ | {"bits": 3},
    "GPTQ in 2 bits": GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}},
    "GPTQ in the marlin layout": GPTQ | {"checkpoint_format": "marlin"},
    "GPTQ in the bitblas layout": GPTQ | {"format": "bitblas"},
    "GPTQ in words of int16": GPTQ | {"pack_dtype": "int16"},
    "hadamard rotation": GPTQ | {"rotation": "hadamard"},
    r"damaged setting \(bits": {"quant_method": "gptq"},
    "damaged pattern": GPTQ | {"dynamic": {"-:(": {}}},
    "AWQ in the gemv layout": AWQ | {"version": "gemv"},
    "AWQ in the llm-awq layout": AWQ | {"backend": "llm-awq"},
    "AWQ in 8 bits": AWQ | {"bits": 8},
    "the format marlin-24": ct(INT4() | {"format": None}, format="marlin-24"),
    "the format mxfp4-pack-quantized": ct(NVFP4() | {"format": "mxfp4-pack-quantized"}),
    "int values of 3 bits": ct(INT4(), INT4(num_bits=3)),
    "int8 scaled by block": ct(INT8(strategy="block", block_structure=[8, 8])),
    "sparse-24-bitmask": ct(FP8(), sparsity_config={"format": "sparse-24-bitmask"}),
    "hadamard transform": ct(INT4(), transform_config=ONLINE),
    "damaged pattern '\\['": ct(INT4(), ignore=["re:["]),
}


@pytest.mark.parametrize("words", UNREADABLE)
def test_a_variant_that_cannot_be_read_is_refused_by_its_config(words):
    config = hf.LlamaConfig(quantization_config=UNREADABLE[words])
    with pytest.raises(UserError, match=f"{words}.*release in 16 bits"):
        supported.adopt_quantization(recipe_for("model"), config)


def test_what_cannot_work_on_a_release_is_refused_by_its_config():
    recipe = recipe_for("model")
    in_nf4 = recipe.changed({"model.quantize": "nf4"})
    with pytest.raises(UserError, match="activation function of falcon"):
        supported.adopt_quantization(recipe, hf.FalconConfig(quantization_config=AWQ))
    for settings in GPTQ, AWQ, ct(NVFP4()):
        config = hf.LlamaConfig(quantization_config=settings)
        with pytest.raises(UserError, match=r"in 4 bits already.*model\.quantize=none"):
            supported.adopt_quantization(in_nf4, config)
        with pytest.raises(UserError, match="pissa rewrites weights"):
            supported.adopt_quantization(recipe.changed({"adapter.init": "pissa"}), config)
    in_8_bits = hf.LlamaConfig(quantization_config=GPTQ | {"bits": 8})
    assert supported.adopt_quantization(in_nf4, in_8_bits) == in_nf4


UP = "model.layers.1.mlp.up_proj"
DAMAGES = {
    "up_proj.qzeros is missing": ("gptq", {f"{UP}.qzeros": None}),
    "up_proj.g_idx is missing": ("gptq version 2", {f"{UP}.g_idx": None}),
    "names groups that have no scales": ("gptq", {f"{UP}.g_idx": torch.arange(32).int()}),
    "bias is not zero": ("gptq", {f"{UP}.bias": torch.ones(80)}),
    r"scales is \[4, 80\], not \[2, 80\]": ("awq", {f"{UP}.scales": torch.ones(4, 80)}),
    "rescaling of an activation": ("awq", {"model.layers.0.mlp.act.scales": torch.ones(80)}),
    "has no .*weight_scale": ("fp8 by channel", {f"{UP}.weight_scale": None}),
    "weight is in torch.float32": ("int4 a byte each", {f"{UP}.weight": torch.ones(80, 32)}),
    "weight_zero_point is missing": ("int8", {f"{UP}.weight_zero_point": None}),
}


def changed_copy(source, target, changes):
    shutil.copytree(source, target)
    tensors = load_file(target / "model.safetensors") | changes
    kept = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    save_file(kept, target / "model.safetensors")
    return target


@pytest.mark.parametrize("words", DAMAGES)
def test_a_damaged_release_is_refused_by_its_tensor(release, tmp_path, words):
    name, changes = DAMAGES[words]
    with pytest.raises(UserError, match=words):
        sources_of(changed_copy(release(name), tmp_path / "copy", changes))


def test_scattered_groups_count_even_if_the_settings_deny_them(release, tmp_path):
    folder = changed_copy(release("gptq in 8 bits"), tmp_path / "copy", {})
    releases.change_config(folder, quantization_config=GPTQ | {"bits": 8, "group_size": 32})
    key = "model.layers.0.mlp.down_proj.weight"
    expected = load_file(twin_of(release("gptq in 8 bits")) / "model.safetensors")[key]
    assert torch.equal(sources_of(folder)[1][key].whole(), expected)


def test_what_is_for_activations_is_left_out_and_the_run_says_so(release, tmp_path):
    cache_scale = {"model.layers.0.self_attn.k_scale": torch.ones(1)}
    model, _ = sources_of(changed_copy(release("fp8 by tensor"), tmp_path / "copy", cache_scale))
    assert "activations are not quantized" in supported.notes_on_release(model.config)[0]
    assert supported.notes_on_release(sources_of(release("int4"))[0].config) == []


def test_a_plan_rehearses_every_block_only_if_the_settings_single_some_out():
    def is_scaled(settings):
        return bool(scaling_of(hf.LlamaConfig(num_hidden_layers=8, quantization_config=settings)))

    everywhere = [f"model.layers.{block}.mlp.up_proj" for block in range(8)]
    assert is_scaled(AWQ)
    assert is_scaled(ct(INT4(), ignore=[*everywhere, "re:.*o_proj"]))
    assert not is_scaled(ct(INT4(), ignore=everywhere[5:]))
    assert not is_scaled(GPTQ | {"dynamic": {r"+:model\.layers\.[67]\..*": {"bits": 8}}})


# On three ranks

ROWS = token_rows(10)
EXPERT_LORA = {"adapter": {"expert_r": 2}}
ON_DISK = {"zero": {"offload_params": "disk"}}
TRAINED = {
    "gptq by AutoGPTQ": {},
    "awq experts": EXPERT_LORA,
    "mixed": ON_DISK,
}
ALSO_TRAINED = {
    "gptq by GPTQModel": {"adapter": {"method": "dora"}},
    "gptq experts": EXPERT_LORA | {"zero": {"offload_params": True}},
    "gptq in 8 bits": {"model": {"quantize": "nf4"}},
    "gptq in Conv1D": {},
    "awq": {"train": {"micro_batch": "auto", "micro_batch_tokens": 34}},
    "int4 reordered": {},
    "int4 in odd sizes": {"adapter": {"modules_to_save": ["down_proj"], "targets": ["q_proj"]}},
    "int8": {"zero": {"stage": 2}},
    "fp8 by block": EXPERT_LORA,
    "nvfp4": EXPERT_LORA,
    "gptq version 2": ON_DISK,
    "fp8 by channel": ON_DISK,
    "int8 by tensor": ON_DISK | EXPERT_LORA,
    "int8 packed": ON_DISK | {"model": {"quantize": "nf4"}},
}


def train_and_tell(recipe):
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(said):
        result = jobs.train(recipe)
    assert isinstance(result, str), result
    return said.getvalue()


def train_and_compare(cases, release, folder):
    """Train the releases on three ranks, and compare with plain PEFT on their twins."""
    rows = write_rows(folder / "rows.jsonl", ROWS)
    calls = {}
    for name, sections in cases.items():
        shorter = {"train": {"steps": 2} | sections.get("train", {}), "memory": {"meter": False}}
        recipe = jobs.write_recipe(
            folder / f"{name}.yaml", release(name), rows, **sections | shorter
        )
        calls[name] = (train_and_tell, recipe)
    said = {name: results[0] for name, results in jobs.on_ranks(3, folder, calls).items()}

    for name, sections in cases.items():
        assert isinstance(said[name], str), said[name]
        twin = mixtures.reference(twin_of(release(name)), sections.get("model"))
        model = mixtures.like_the_run(twin, folder / name / "adapter")
        losses, norms = zip(*plain.train(model, plain.in_batches(ROWS, 5, 2)), strict=True)
        lines = jobs.metrics(folder / name)
        assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-4), name
        assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=1e-3), name
        adapter = plain.adapter_in(folder / name / "adapter")
        assert plain.distance(adapter, plain.adapter_of(model)) < 1e-3, name

        merged = folder / f"{name} merged"
        safetune.merge(folder / name, merged)
        assert "quant" not in (merged / "config.json").read_text()
        assert not list(merged.glob("quant*"))
        twin_keys = load_file(twin_of(release(name)) / "model.safetensors").keys()
        assert load_file(merged / "model.safetensors").keys() == twin_keys
        expected_loss = pytest.approx(plain.mean_loss(model, ROWS[:3]), rel=1e-4)
        assert plain.mean_loss(mixtures.reference(merged), ROWS[:3]) == expected_loss, name
    return said


def test_each_format_trains_and_merges_as_its_twin_does(release, tmp_path):
    said = train_and_compare(TRAINED, release, tmp_path)
    assert "stay in the checkpoint's AWQ" in said["awq experts"]
    assert "merge it first" in said["gptq by AutoGPTQ"]  # transformers cannot load that folder
    assert "vllm serve" in said["mixed"]

    with pytest.raises(UserError, match="holds its weights only in 4 bits"):
        safetune.merge(tmp_path / "awq experts", tmp_path / "never", dequantized=False)

    # For llama.cpp with an adapter, the base is written dense.
    adapter = tmp_path / "mixed/adapter"
    recipe = load_recipe(tmp_path / "mixed.yaml")
    gguf._write_base(gguf._checked_job(recipe, adapter, apart=True), adapter, tmp_path / "base")
    twin = load_file(twin_of(release("mixed")) / "model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "base/model.safetensors"), twin, rtol=0, atol=0)


@pytest.mark.long
def test_other_variants_and_methods_train_and_merge_as_their_twins_do(release, tmp_path):
    said = train_and_compare(ALSO_TRAINED, release, tmp_path)
    assert "PEFT cannot put this adapter on this base in GPTQ" in said["gptq by GPTQModel"]

    # The library itself, under transformers and PEFT, gives the model that was trained.
    base = hf.AutoModelForCausalLM.from_pretrained(release("int8"), dtype=torch.float32)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "int8/adapter")
    merged = mixtures.reference(tmp_path / "int8 merged")
    expected = plain.mean_loss(merged, ROWS[:3])
    assert plain.mean_loss(loaded, ROWS[:3]) == pytest.approx(expected, rel=1e-4)


def resume_and_use(recipe):
    """Return a run's losses after it was resumed, its held-out loss and an answer."""
    jobs.train(recipe, "train.steps=1")
    run = jobs.train(recipe, "train.steps=2")
    jobs.ranks_here().gather(None)
    losses = [line["loss"] for line in jobs.metrics(run)]
    return losses, jobs.evaluate(run)["eval_loss"], jobs.generate(run, "Once")


@pytest.mark.long
def test_resuming_judging_dpo_and_full_tuning_are_as_on_the_twin(release, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    pairs = [{"prompt": f"Say {n}.", "chosen": f"It is {n}.", "rejected": "No."} for n in range(10)]
    pairs = write_rows(tmp_path / "pairs.jsonl", pairs)
    kinds = {
        "dpo": ("awq", pairs, {"objective": {"kind": "dpo"}}),
        "full": ("gptq symmetric", rows, {"adapter": {"method": "none"}}),
    }
    calls = {}
    for kind, (name, data, sections) in kinds.items():
        for side, base in ("release", release(name)), ("twin", twin_of(release(name))):
            path = tmp_path / f"{kind} {side}.yaml"
            more = {"data": {"eval": 0.3}, "memory": {"meter": False}}
            calls[kind, side] = (
                resume_and_use,
                jobs.write_recipe(path, base, data, **sections | more),
            )
    results = jobs.on_ranks(2, tmp_path, calls)
    for kind in kinds:
        losses, eval_loss, answer = results[kind, "release"][0]
        twin_losses, twin_eval_loss, twin_answer = results[kind, "twin"][0]
        assert len(losses) == 2
        assert [*losses, eval_loss] == pytest.approx([*twin_losses, twin_eval_loss], rel=1e-4)
        assert isinstance(answer, str) and answer == twin_answer
    assert "quantization_config" not in json.loads(
        (tmp_path / "full release/model/config.json").read_text()
    )


@pytest.mark.long
@pytest.mark.gpu
def test_on_a_gpu_they_train_as_their_twins_with_no_more_waits(release, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    names = "gptq by AutoGPTQ", "awq experts", "mixed"
    small = {"train": {"steps": 3}, "memory": {"budget": "min"}}
    calls = {}
    for name in names:
        for side, base in ("release", release(name)), ("twin", twin_of(release(name))):
            recipe = jobs.write_recipe(tmp_path / f"{name} {side}.yaml", base, rows, **small)
            calls[name, side] = watched.train, recipe
    results = jobs.on_ranks(1, tmp_path, calls, gpu=True)
    for name in names:
        assert not [line for line in results[name, "release"][0]["waits"] if "formats/" in line]
        losses = [line["loss"] for line in jobs.metrics(tmp_path / f"{name} release")]
        twin_losses = [line["loss"] for line in jobs.metrics(tmp_path / f"{name} twin")]
        assert len(losses) == 3 and losses == pytest.approx(twin_losses, rel=1e-4)


@pytest.mark.long
def test_llama_70b_in_awq_is_planned_for_eight_small_gpus(tmp_path):
    shape = dict(load_recipe("llama70b_qlora_offload").model.shape, quantization_config=AWQ)
    del shape["of"]
    hf.AutoConfig.for_model(**shape).save_pretrained(tmp_path)
    overrides = [f"model.path={tmp_path}", "model.quantize=none", "memory.budget=min"]
    plan = plan_in_child(load_recipe("llama70b_qlora_offload", overrides), gpu_ranks("rtx3080", 8))

    in_blocks = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
    bytes_a_value = 1 / 2 + (2 + 1 / 2) / 128  # the code, and its group's scale and zero point
    total_bytes = in_blocks * bytes_a_value + 2 * 32000 * 8192 * 2
    assert plan["parts"]["weight shard"] == pytest.approx(total_bytes / 8 / 2**20, rel=0.005)
    assert plan["peak_mib"] <= 7600
