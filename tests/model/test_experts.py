"""Mixtures of experts on three ranks that route apart, beside plain PEFT.

The reference uses transformers' loop over experts.
"""

import contextlib
import io
import json
import random
import shutil
from functools import partial
from unittest.mock import patch

import families
import peft
import pytest
import torch
import transformers as hf
import yaml
from models import token_rows, write_rows
from safetensors.torch import load_file, save_file
from support import jobs, mixtures, observed, plain
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import safetune
from safetune.model.adapters.targets import choose_targets
from safetune.model.experts import forward
from safetune.model.experts.routes import SortedRoutes, grouped_tiles, worst_ends
from safetune.model.weights.four_bit import FourBitLayout, rounded
from safetune.model.weights.stored import concatenated, in_memory
from safetune.recipe.schema import AdapterSection

ROWS = mixtures.rows_apart(token_rows(10))
NF4, LORA = {"model": {"quantize": "nf4"}}, {"adapter": {"expert_r": 2}}
MANY_ROWS = {
    "train": {"micro_batch": "auto", "micro_batch_tokens": 34},
    "memory": {"offload_activations": True},
}
BALANCED = {"router_aux_loss_coef": 0.5}
ROUTER = peft.LoraConfig(
    r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
)
CASES = {
    **{family: (family, LORA) for family in mixtures.CONFIGS},
    **{
        f"{family} in nf4": (family, LORA | NF4 | {"memory": {"tile_tokens": 7}})
        for family in mixtures.CONFIGS
    },
    "stored as stacks": ("stacks", LORA | NF4 | MANY_ROWS | {"zero": {"resident_adapters": False}}),
    "kept for backward": (
        "gpt_oss",
        LORA | NF4 | {"zero": {"reuse_distance": 10**9}, "memory": {"tile_tokens": 5}},
    ),
    "frozen and dense": ("qwen3_moe", {"model": {"quantize": "nf4", "quantize_experts": False}}),
    "experts alone": (
        "qwen2_moe",
        {"adapter": {"expert_r": 9, "targets": [], "exclude": ["layers.0"]}},
    ),
    "mxfp4": ("mxfp4", LORA | {"zero": {"offload_params": True}}),
    "mxfp4 beside nf4": ("mxfp4", NF4 | {"memory": {"checkpointing": False}}),
    "fp8": ("fp8", LORA),
    "fp8 to nf4": ("fp8", NF4),
    "PEFT's own": ("qwen3_moe", NF4 | {"adapter": {"init_from": "theirs"}}),
    "one adapter an expert": ("mixtral", {"adapter": {"init_from": "older"}}),
    "balanced": ("mixtral", LORA | {"train": BALANCED | {"micro_batch": 1}}),
    "balanced at once": ("gpt_oss", MANY_ROWS | {"train": MANY_ROWS["train"] | BALANCED}),
    "balanced router": ("qwen3_moe", {"adapter": {"init_from": "theirs"}, "train": BALANCED}),
}
# These run as on a GPU that has no kernel for grouped products.
PADDED = "gpt_oss", "mixtral in nf4", "stored as stacks", "mxfp4", "fp8", "balanced at once"
EVALUATED = "gpt_oss in nf4", "frozen and dense", "mxfp4", "fp8", "PEFT's own"  # by `eval` too
REFUSED = {
    "expert_r is for routed experts": ("llama", LORA),
    "leaves none": ("mixtral", {"adapter": {"expert_r": 2, "exclude": ["experts"]}}),
    "from adapter.expert_r": ("qwen3_moe", {"adapter": {"targets": ["q_proj", "down_proj"]}}),
    "llama has no balancing loss": ("llama", {"train": BALANCED}),
    "has no model.layers.0.self_attn.q_proj.weight_scale_inv": ("no scales", {}),
}


def train_and_tell(recipe, evaluated, padded):
    with (
        contextlib.redirect_stderr(io.StringIO()) as said,
        contextlib.redirect_stdout(said),
        patch.object(forward, "has_grouped_product", return_value=not padded),
    ):
        run = observed.train(recipe)
    jobs.ranks_here().gather(None)
    result = (
        run if isinstance(run, dict) else jobs.evaluate(run) if evaluated else jobs.metrics(run)[-1]
    )
    return result | {"said": said.getvalue()}


def as_before_the_key(recipe, run):
    """Evaluate and twice resume a run, as releases without `quantize_experts` stored it."""
    from pathlib import Path

    from safetune.checkpoint.files import checksum_of

    jobs.train(recipe, "model.quantize_experts=false", "train.steps=1")
    if jobs.ranks_here().first:
        for path in Path(run, "identity.json"), Path(run, "checkpoints/step-1/state.json"):
            content = json.loads(path.read_text())
            del content["settings"]["model.quantize_experts"]
            content |= {"checksum": checksum_of(content)} if content.pop("checksum", None) else {}
            path.write_text(json.dumps(content))
        stored = yaml.safe_load(Path(run, "recipe.yaml").read_text())
        del stored["model"]["quantize_experts"]
        Path(run, "recipe.yaml").write_text(yaml.safe_dump(stored, sort_keys=False))
    jobs.ranks_here().gather(None)
    first = jobs.metrics(run)[0]["eval_loss"], jobs.evaluate(run)["eval_loss"]
    return [*first, jobs.train(recipe, "train.steps=2"), jobs.train(recipe)]


def write_older_adapter(folder):
    """As PEFT saved it when each expert was a module."""
    shapes = {"w1": (35, 40), "w2": (40, 35), "w3": (35, 40)}
    paths = [
        (f"{layer}.block_sparse_moe.experts.{e}.{w}", w)
        for layer in (0, 1)
        for e in range(5)
        for w in shapes
    ]
    tensors = {
        f"base_model.model.model.layers.{p}.lora_A.weight": torch.randn(2, shapes[w][1])
        for p, w in paths
    }
    tensors |= {
        f"base_model.model.model.layers.{p}.lora_B.weight": torch.randn(shapes[w][0], 2)
        for p, w in paths
    }
    peft.LoraConfig(
        r=2, lora_alpha=2, target_modules=list(shapes), task_type="CAUSAL_LM"
    ).save_pretrained(folder)
    save_file(
        {name: 0.1 * tensor for name, tensor in tensors.items()},
        folder / "adapter_model.safetensors",
    )


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("experts")
    for family in mixtures.CONFIGS:
        mixtures.write_mixture(family, folder / "bases" / family)
    mixtures.write_mixture("qwen3_moe", folder / "bases/stacks", save_original_format=False)
    mixtures.in_mxfp4(mixtures.write_mixture("gpt_oss", folder / "bases/mxfp4"))
    shutil.copytree(
        mixtures.in_fp8(mixtures.write_mixture("qwen2_moe", folder / "bases/fp8")),
        folder / "bases/no scales",
    )
    shutil.copytree(tiny("llama"), folder / "bases/llama")
    tensors = load_file(folder / "bases/fp8/model.safetensors")
    del tensors["model.layers.0.self_attn.q_proj.weight_scale_inv"]
    save_file(tensors, folder / "bases/no scales/model.safetensors")
    plain.adapted(mixtures.reference(folder / "bases/qwen3_moe"), ROUTER).save_pretrained(
        folder / "theirs"
    )
    write_older_adapter(folder / "older")

    rows, calls = write_rows(folder / "rows.jsonl", ROWS), {}
    held_out = write_rows(folder / "held_out.jsonl", ROWS[:3])
    federated = {"clients": 2, "rounds": 1, "local_steps": 1, "aggregate": "svd", "per_round": 1}
    others = {
        "older run": ("qwen3_moe", NF4),
        "svd": ("mixtral", LORA | {"federated": federated, "train": {"steps": None}}),
    }
    for name, (base, sections) in (CASES | REFUSED | others).items():
        sections = sections | {
            "train": {"steps": 3} | sections.get("train", {}),
            "data": {"eval": held_out},
        }
        sections |= {"memory": {"meter": False} | sections.get("memory", {})}
        if start := sections.get("adapter", {}).get("init_from"):
            sections["adapter"] = {"init_from": str(folder / start)}
        recipe = jobs.write_recipe(
            folder / f"{name}.yaml", folder / "bases" / base, rows, **sections
        )
        calls[name] = (
            (as_before_the_key, recipe, str(folder / name))
            if name == "older run"
            else (train_and_tell, recipe, name in EVALUATED, name in PADDED)
        )
    return folder, {name: outcome[0] for name, outcome in jobs.on_ranks(3, folder, calls).items()}


def routed(model, batch):
    """The summed loss of a global batch, and each layer's router logits for all its tokens."""
    logits, total = [], 0
    for row in batch:
        output = model(input_ids=torch.tensor([row["input_ids"]]), output_router_logits=True)
        labels = torch.tensor(row["labels"][1:])
        total += torch.nn.functional.cross_entropy(output.logits[0, :-1], labels, reduction="sum")
        logits.append(output.router_logits)
    return total, tuple(map(torch.cat, zip(*logits, strict=True)))


def with_balancing(coefficient, model, batch):
    (total, logits), count = (
        routed(model, batch),
        sum(label != -100 for row in batch for label in row["labels"][1:]),
    )
    return total + count * coefficient * load_balancing_loss_func(
        logits, logits[0].shape[1], 2
    ), count


def started(folder, name):
    base, sections = CASES[name]
    model = mixtures.reference(folder / "bases" / base, sections.get("model"))
    if start := sections.get("adapter", {}).get("init_from"):
        return peft.PeftModel.from_pretrained(model, folder / start, is_trainable=True)
    return mixtures.like_the_run(model, folder / name / "adapter")


@pytest.mark.parametrize("name", CASES)
def test_it_learns_evaluates_and_merges_as_plain_peft_does(ran, name, capsys):
    folder, (base, sections) = ran[0], CASES[name]
    assert "error" not in ran[1][name], ran[1][name]["error"]
    assert "does without" not in ran[1][name]["said"]
    observed.check_optimizations(folder / name, {"grouped_experts"})
    model, lines = started(folder, name), jobs.metrics(folder / name)
    loss = partial(with_balancing, sections.get("train", {}).get("router_aux_loss_coef", 0))
    expected = plain.train(model, [[batch] for batch in plain.in_batches(ROWS, 5, 3)], loss=loss)
    assert [line["loss"] for line in lines] == pytest.approx(
        [loss for loss, _ in expected], rel=1e-4
    )
    assert [line["grad_norm"] for line in lines] == pytest.approx(
        [norm for _, norm in expected], rel=1e-3
    )
    assert (
        plain.distance(plain.adapter_in(folder / name / "adapter"), plain.adapter_of(model)) < 1e-3
    )

    loaded = mixtures.reference(folder / "bases" / base, sections.get("model"))
    loaded = peft.PeftModel.from_pretrained(loaded, folder / name / "adapter")
    safetune.merge(folder / name, folder / f"{name} merged", dequantized="model" in sections)
    merged = mixtures.reference(folder / f"{name} merged")
    for other in model, loaded, merged:
        assert plain.mean_loss(other, ROWS[:3], families.summed_loss) == pytest.approx(
            ran[1][name]["eval_loss"], rel=1e-4
        )
    if base in ("fp8", "mxfp4"):
        assert f"has in {base.upper()} is written in fp32" in "".join(capsys.readouterr())
    else:
        keys = [
            load_file(path / "model.safetensors").keys()
            for path in (folder / "bases" / base, folder / f"{name} merged")
        ]
        assert keys[0] == keys[1]


def test_expert_r_is_the_rank_on_each_expert_with_the_others_scaling(ran):
    tensors, experts = (
        plain.adapter_in(ran[0] / "mixtral/adapter"),
        "base_model.model.model.layers.1.mlp.experts",
    )
    assert tensors[f"{experts}.base_layer.lora_A.weight"].shape == (5 * 2, 40)
    assert tensors[f"{experts}.lora_B.weight"].shape == (40, 2 * 5)
    assert {
        m.scaling["default"] for m in started(ran[0], "mixtral").modules() if hasattr(m, "lora_A")
    } == {32 / 4}
    assert all(
        "layers.1.mlp.experts" in key for key in plain.adapter_in(ran[0] / "experts alone/adapter")
    )


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "gpt_oss in nf4", "stored as stacks", "balanced", "balanced at once"]
)
def test_the_load_is_that_of_the_global_batchs_real_tokens(ran, name):
    logits, line = routed(started(ran[0], name), ROWS[:5])[1], jobs.metrics(ran[0] / name)[0]
    routes = torch.stack(
        [each.topk(2).indices.flatten().bincount(minlength=each.shape[1]) for each in logits]
    ).float()
    assert line["expert_load"] == pytest.approx(float((routes / routes.mean()).max()))
    assert line["idle_experts"] == pytest.approx(float((routes == 0).float().mean()))
    assert ("aux_loss" in line) == name.startswith("balanced")


def test_the_rows_do_route_apart(ran):
    low, high = (
        routed(started(ran[0], "qwen3_moe"), [row])[1][0].topk(2).indices.unique()
        for row in ROWS[:2]
    )
    assert set(low.tolist()).isdisjoint(high.tolist())


def test_a_run_says_how_its_experts_are_held_and_whether_they_learn(ran):
    said = {name: ran[1][name]["said"] for name in CASES}
    assert (
        "in nf4 too: model.quantize_experts=false" in said["mixtral in nf4"]
        and "frozen" not in said["mixtral in nf4"]
    )
    assert (
        "not held in nf4" in said["frozen and dense"]
        and "adapter.expert_r" in said["frozen and dense"]
    )
    assert "checkpoint's MXFP4" in said["mxfp4 beside nf4"] and "checkpoint's FP8" in said["fp8"]


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_work_is_refused(ran, words):
    assert words in ran[1][words]["error"] and ran[1][words]["code"] == 2


def test_a_stored_run_without_the_key_keeps_its_dense_experts(ran):
    logged, evaluated, *resumed = ran[1]["older run"]
    assert (
        evaluated == pytest.approx(logged, rel=1e-6) and resumed == [str(ran[0] / "older run")] * 2
    )
    losses = [
        [line["loss"] for line in jobs.metrics(ran[0] / name)]
        for name in ("older run", "frozen and dense")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def test_one_clients_experts_come_through_the_svd_unchanged(ran):
    assert jobs.metrics(ran[0] / "svd")[-1]["aggregation_error"] < 1e-3


@pytest.mark.parametrize("seed", range(30))
def test_tiles_hold_each_route_once_under_its_own_expert(seed):
    draw = random.Random(seed)
    experts, most, at_once = draw.randint(1, 12), draw.randint(1, 30), draw.randint(1, 5)
    used = draw.sample(range(experts), draw.randint(1, experts))
    chosen = torch.tensor([draw.choices(used, k=3) for _ in range(draw.randint(1, 20))])
    tiles = list(grouped_tiles(SortedRoutes(chosen, experts), most, at_once))
    assert sorted(torch.cat([tile.routes for tile in tiles]).tolist()) == list(
        range(chosen.numel())
    )
    for tile in tiles:
        assert len(tile.routes) <= most and all(
            len(group.offsets) <= at_once for group in tile.parts
        )
        for groups in [tile.whole], tile.parts:
            owners = [
                torch.arange(experts)[g.experts].repeat_interleave(
                    g.offsets.diff(prepend=torch.zeros(1).int())
                )
                for g in groups
            ]
            assert torch.equal(torch.cat(owners), chosen.view(-1)[tile.routes])
            assert torch.equal(
                torch.cat([tile.routes[group.rows] for group in groups]), tile.routes
            )
    ends = worst_ends(chosen.numel(), experts, min(most, chosen.numel()), min(at_once, experts))
    assert len(ends) == experts and ends == sorted(ends) and ends[-1] == chosen.numel()


@pytest.mark.parametrize("seed", range(12))
def test_any_experts_of_a_stack_dequantize_as_in_the_whole(seed):
    import bitsandbytes.functional as bnb

    draw, double = random.Random(seed), bool(seed % 2)
    stack = torch.randn(
        draw.randint(2, 9),
        draw.randint(1, 150),
        draw.randint(1, 90),
        generator=torch.manual_seed(seed),
    )
    whole = bnb.dequantize_4bit(
        *bnb.quantize_4bit(stack.view(1, -1), quant_type="nf4", compress_statistics=double)
    )
    source = concatenated([in_memory(expert) for expert in stack], tuple(stack.shape))
    ours = rounded(source, FourBitLayout(tuple(stack.shape), "nf4", double), torch.device("cpu"))
    experts = slice(*sorted(draw.sample(range(len(stack) + 1), 2)))
    torch.testing.assert_close(ours.rows(experts), whole.reshape(stack.shape)[experts])


@pytest.mark.parametrize("original", [True, False])
def test_fp8_blocks_that_do_not_divide_a_weight_keep_their_scales(tmp_path, original):
    from safetune.model.base import open_base
    from safetune.model.weights.sources import open_weights
    from safetune.recipe.schema import ModelSection

    dense = mixtures.reference(
        mixtures.write_mixture("qwen3_moe", tmp_path, save_original_format=original)
    ).state_dict()
    base = open_base(ModelSection(path=str(mixtures.in_fp8(tmp_path, (24, 48))), dtype="fp32"))
    for name, stored in open_weights(base.section, base.skeleton()).under_model_names().items():
        if "proj" in name:
            packed = torch.cat(
                [
                    stored.layout_bytes().read(0, 7),
                    stored.layout_bytes().read(7, stored.layout.nbytes),
                ]
            )
            torch.testing.assert_close(
                stored.layout.dequantize(packed), dense[name], rtol=0.07, atol=1e-4
            )


@pytest.mark.parametrize(
    ("count", "adapter", "stored", "are_adapted"),
    [
        (255, {}, [], True),
        (256, {}, [], False),
        (256, {"targets": ["down_proj"]}, [], True),
        (256, {}, ["model.layers.0.mlp.experts"], True),
    ],
)
def test_all_linear_leaves_very_many_experts_frozen(count, adapter, stored, are_adapted):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 10, "num_experts": count}
    config = hf.Qwen2MoeConfig(**sizes, moe_intermediate_size=8, shared_expert_intermediate_size=8)
    model = hf.Qwen2MoeForCausalLM(config)
    targets = choose_targets(AdapterSection(**adapter), model, stored).target_modules
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets))
    trained = [name for name, weight in adapted.named_parameters() if weight.requires_grad]
    assert any(".shared_expert.down_proj." in name for name in trained)
    assert any(".experts." in name for name in trained) == are_adapted
