"""One family of each kind, held to what benchmarks/families.py holds them all to."""

import json
import re

import families
import pytest
import transformers as hf
from families import SHARED_KEYS
from support import jobs, plain

import safetune

WORK = {
    "shared keys": ("gemma4_text", SHARED_KEYS, {}),
    "shared keys, with towers": (
        "gemma4",
        {"text_config": SHARED_KEYS, "vision_config": {}},
        {"targets": ["q_proj", "v_proj"]},
    ),
    "adds in place": ("falcon", {}, {}),
    "mamba hybrid": ("falcon_h1", {}, {}),
    "mamba hybrid with experts": ("nemotron_h", {}, {}),
    "router, with a tower": ("llama4", {}, {}),
    "shared and routed experts": ("qwen2_moe", {}, {}),
    "dense blocks, then experts": ("deepseek_v3", {}, {}),
    "experts left out": ("qwen2_moe", {}, {"exclude": ["experts", "layers.0"]}),
    "renamed tensors": ("gemma3", {}, {}),
    "a text-only class besides": ("qwen3_5", {}, {}),
    "split on loading": ("lara_mini", {}, {}),
    "renames that garble an adapter": ("laguna", {}, {}),
    "routers": ("phimoe", {}, {}),
    "no cache": ("openai-gpt", {}, {}),
    "blocks that run in cycles": ("hrm_text", {}, {}),
    "a tower in the text model": ("git", {}, {}),
}
DROPPED = {"blocks that run in cycles": ["checkpointing"]}
REFUSED = {
    "bert": "see the later ones",
    "cpmant": "see the later ones",
    "molmo2": "besides text",
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder, calls = tmp_path_factory.mktemp("families"), {}
    for name, (family, changes, adapter) in (
        WORK | {name: (name, {}, {}) for name in REFUSED}
    ).items():
        assert families.write_family(family, folder / name / "base", changes, depth=2) is None
        memory = {"preflight": False, "meter": False}
        calls[name] = (
            families.train_and_evaluate,
            families.write_job(folder / name, adapter=adapter, memory=memory),
        )
    return folder, {name: outcome[0] for name, outcome in jobs.on_ranks(2, folder, calls).items()}


def adapted(ran, name):
    return " ".join(plain.adapter_in(ran[0] / name / "run/adapter"))


@pytest.mark.parametrize("name", WORK)
def test_it_learns_saves_and_merges_as_plain_peft_does(ran, name):
    status, remark = families.judge(ran[0] / name, ran[1][name])
    assert status == "works", remark
    assert re.findall("does without ([^,]+)|(not be checked)", remark) == [
        (optimization, "") for optimization in DROPPED.get(name, ())
    ]


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_no_causal_model_is_refused_by_train_and_by_plan(ran, name):
    status, remark = families.judge(ran[0] / name, ran[1][name])
    assert status == "refused" and REFUSED[name] in remark
    with pytest.raises(safetune.UserError, match=REFUSED[name]):
        safetune.plan(ran[0] / name / "base")


@pytest.mark.parametrize(
    "name",
    [
        "shared keys, with towers",
        "router, with a tower",
        "renamed tensors",
        "a text-only class besides",
    ],
)
def test_adapters_are_on_the_language_model_only(ran, name):
    assert all(
        "language_model" in key and "router" not in key for key in adapted(ran, name).split()
    )


def test_routed_experts_have_adapters_unless_excluded(ran):
    assert "layers.0.mlp.experts.lora_A" in adapted(ran, "shared and routed experts")
    left = adapted(ran, "experts left out")
    assert (
        "layers.1.mlp.shared_expert.down_proj" in left
        and ".experts." not in left
        and "layers.0." not in left
    )


def test_a_merged_multimodal_model_names_the_class_of_its_base(ran):
    folder = ran[0] / "a text-only class besides"
    safetune.merge(folder / "run/checkpoints/step-2", folder / "again")
    assert json.loads((folder / "again/config.json").read_text())["architectures"] == [
        "Qwen3_5ForConditionalGeneration"
    ]
    assert families.held_out_loss(families.load(folder / "again")) == pytest.approx(
        ran[1][folder.name]["eval_loss"], rel=1e-5
    )


def test_an_encoder_decoder_is_refused_although_its_decoder_is_causal(tmp_path):
    hf.WhisperConfig(architectures=["WhisperForConditionalGeneration"]).save_pretrained(tmp_path)
    with pytest.raises(safetune.UserError, match="encoder-decoder"):
        safetune.plan(tmp_path)
