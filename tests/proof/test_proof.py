"""The start-up proof names the optimization that a planted fault breaks, and no other."""

from contextlib import nullcontext
from types import SimpleNamespace

import families
import pytest
import torch
import transformers as hf
from families import SHARED_KEYS
from support import jobs, plain
from support.proofs import verdict
from transformers.models.llama import modeling_llama

import safetune
from safetune import UserError
from safetune.execution.optimizations import Optimization
from safetune.model.activations import checkpointing, plain_blocks, recompute
from safetune.model.attention import interface
from safetune.model.attention.kept import KeptAttention
from safetune.model.base import open_base
from safetune.model.experts import forward as experts
from safetune.model.loss import chunked_loss
from safetune.model.weights import linear
from safetune.proof import thin_copy, trial
from safetune.proof.prove import FALLBACKS
from safetune.proof.verdict import Verdict
from safetune.recipe.load import default_recipe, load_recipe
from safetune.training.probes import check_loaded_model


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma4")
    assert families.write_family("gemma4_text", folder / "base", SHARED_KEYS, depth=2) is None
    return folder


def blind_to_shared_state(patch):
    patch.setattr(checkpointing, "MutableMapping", dict)  # Gemma 4's is a UserDict


def test_state_that_passes_the_checkpoint_unseen_is_caught(gemma4, monkeypatch):
    # Its blocks have a second input that learns.
    whole_blocks = {Optimization.CONTEXT_PARALLEL, Optimization.TOKEN_TILES}
    assert verdict(gemma4 / "base") == Verdict(whole_blocks)
    assert verdict(gemma4 / "base", "memory.budget=auto") == Verdict(
        {Optimization.LAYER_MAJOR, *whole_blocks}
    )
    blind_to_shared_state(monkeypatch)
    found = verdict(gemma4 / "base")
    assert (
        found.dropped == {Optimization.CHECKPOINTING, *whole_blocks}
        and "a gradient is" in found.notes[0]
    )


def train_with_the_fault(recipe):
    with pytest.MonkeyPatch.context() as patch:
        blind_to_shared_state(patch)
        return families.train_and_evaluate(recipe)


def test_the_run_then_says_so_and_learns_the_right_thing(gemma4):
    recipe = families.write_job(gemma4, memory={"preflight": False, "offload_activations": True})
    status, remark = families.judge(
        gemma4, jobs.on_ranks(2, gemma4, {"job": (train_with_the_fault, recipe)})["job"][0]
    )
    assert status == "works" and "does without checkpointing" in remark


def mixing_tokens(patch):
    forward = modeling_llama.LlamaMLP.forward
    patch.setattr(
        modeling_llama.LlamaMLP, "forward", lambda self, x: forward(self, x + 0.1 * x.cumsum(1))
    )


def counting_the_padding(patch):
    forward = modeling_llama.LlamaModel.forward

    def scaled(self, input_ids, **options):
        output = forward(self, input_ids, **options)
        output.last_hidden_state = output.last_hidden_state * (1 + (input_ids == 0).float().mean())
        return output

    patch.setattr(modeling_llama.LlamaModel, "forward", scaled)


def wrong_scale(patch):
    attend = interface.causal_attention
    patch.setattr(
        interface,
        "causal_attention",
        lambda rows, query, *rest, **options: attend(rows, 1.1 * query, *rest, **options),
    )


def keeping_the_wrong_output(patch):
    keep = KeptAttention._keep
    patch.setattr(
        KeptAttention, "_keep", lambda self, results: keep(self, (2 * results[0], *results[1:]))
    )


FAULTS = {
    Optimization.KEPT_ATTENTION: keeping_the_wrong_output,
    Optimization.LEAN_PLAIN_BLOCKS: lambda patch: patch.setattr(
        plain_blocks._CheapCall, "output", lambda call: call.inputs[0]
    ),
    Optimization.MLP_TILES: mixing_tokens,
    Optimization.MASK_FREE_PADDING: counting_the_padding,
    Optimization.MASK_FREE_ATTENTION: wrong_scale,
    Optimization.GROUPED_EXPERTS: lambda patch: patch.setattr(
        experts, "apply_gate", lambda module, x: x.chunk(2, -1)[0]
    ),
    Optimization.RECOMPUTE_SKIPPING: lambda patch: patch.setattr(
        recompute, "_reads", lambda *_: False
    ),
    Optimization.CHUNKED_LOSS: lambda patch: patch.setattr(
        chunked_loss, "chunks", lambda count, size: [slice(1, count)]
    ),
}


@pytest.mark.parametrize("optimization", FAULTS)
def test_each_optimization_is_dropped_for_its_own_fault(tiny, monkeypatch, optimization):
    FAULTS[optimization](monkeypatch)
    found = verdict(
        tiny("mixtral" if optimization == Optimization.GROUPED_EXPERTS else "llama"),
        "train.micro_batch=2",
        f"memory.plain_blocks={int(optimization == Optimization.LEAN_PLAIN_BLOCKS)}",
    )
    assert [name for name in found.dropped if name in FALLBACKS] == [optimization]
    assert (
        optimization == Optimization.MASK_FREE_ATTENTION
        or optimization.description in found.notes[0]
    )


def test_a_layer_that_mixes_tokens_is_given_neither_joined_rows_nor_tiles(tiny, monkeypatch):
    mixing_tokens(monkeypatch)
    assert verdict(tiny("llama")).dropped == {
        Optimization.PADDING_FREE,
        Optimization.CONTEXT_PARALLEL,
        Optimization.TOKEN_TILES,
        Optimization.MLP_TILES,
    }


def wrong_gradient(patch):
    backward = linear._Project.backward

    def wrong(ctx, grad):
        return backward(ctx, 1.01 * grad)

    patch.setattr(linear._Project, "backward", staticmethod(wrong))


def test_a_fault_that_no_optimization_explains_is_refused(tiny, monkeypatch):
    wrong_gradient(monkeypatch)
    with pytest.raises(UserError, match="even with no optimization, a gradient is"):
        verdict(tiny("llama"))


@pytest.mark.parametrize(
    "overrides",
    [
        [
            "model.dtype=bf16",
            "adapter.dropout=0.5",
            "model.config={attn_pdrop: 0.5, resid_pdrop: 0.5}",
        ],
        ["model.dtype=fp16", "model.quantize=nf4", "adapter.method=dora", "adapter.exclude=[h.1]"],
        ["adapter.method=none"],
    ],
)
def test_no_false_alarm_and_no_draw_from_the_runs_random_numbers(tiny, overrides):
    folder, state = tiny("gpt2"), torch.get_rng_state()
    assert verdict(folder, *overrides) == Verdict() and torch.equal(state, torch.get_rng_state())


def test_a_family_that_amplifies_rounding_has_no_false_alarm_and_hides_no_fault(
    tmp_path, monkeypatch
):
    depth = {"num_hidden_layers": 8, "n_input_layers": 2, "n_output_layers": 2}
    hf.AutoConfig.for_model("dory", n_recurrent_loops=1, **depth).save_pretrained(tmp_path)
    assert verdict(tmp_path) == Verdict()

    recipe = default_recipe(str(tmp_path), [])
    thin, _ = thin_copy.thin_copy_for_text(recipe, open_base(recipe.model))
    wrong_gradient(monkeypatch)
    assert "a gradient is" in trial.Trial(thin, training=True).fault_without(Optimization)
    monkeypatch.setattr(trial, "CHAOTIC_ERROR", torch.inf)  # so that the first weights stay
    assert trial.Trial(thin, training=True).fault_without(Optimization) is None


@pytest.mark.parametrize("name", ["gpt2_lora", "llama70b_qlora_offload", "qwen2_5_7b_lora"])
def test_the_copy_of_a_real_model_is_small(name):
    recipe = load_recipe(name)
    _, model = thin_copy.thin_copy_for_text(recipe, open_base(recipe.model, shape_only=True))
    assert model.num_parameters() < 300_000


def without_a_copy(recipe):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thin_copy, "MAX_PARAMETERS", 0)
        return families.train_and_evaluate(recipe)


def switched_off(recipe, *overrides):
    job, ids = safetune.prepare(recipe, overrides), torch.tensor([[5, 9, 7, 200]])
    job.step(next(job.batches()))
    with torch.no_grad():
        tuned = job.model(input_ids=ids).logits.tolist()
        try:
            with job.model.disable_adapter():
                base = job.model(input_ids=ids).logits.tolist()
        except UserError as error:
            base = str(error)
    learns = isinstance(base, str) or job.step(next(job.batches())).grad_norm
    job.close()
    return tuned, base, learns


SWITCHED = {
    "lora": [],
    "dora": ["adapter.method=dora"],
    "pissa": ["adapter.init=pissa"],
    "ia3": ["adapter.method=ia3", "adapter.r=16"],
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny, rows_file):
    folder, calls = tmp_path_factory.mktemp("proof"), {}
    for family in "bert", "llama":
        families.write_family(family, folder / family / "base")
        calls[family] = (
            without_a_copy,
            families.write_job(folder / family, memory={"preflight": False}),
        )
    recipe = jobs.write_recipe(folder / "own.yaml", tiny("llama"), rows_file)
    calls |= {name: (switched_off, recipe, *overrides) for name, overrides in SWITCHED.items()}
    calls["copies"] = switched_off, recipe, "adapter.modules_to_save=[lm_head]"
    return {name: outcome[0] for name, outcome in jobs.on_ranks(2, folder, calls).items()}


def test_with_no_copy_every_optimization_is_off(tiny, monkeypatch):
    monkeypatch.setattr(thin_copy, "MAX_PARAMETERS", 0)
    assert verdict(tiny("llama")).dropped == set(Optimization) - {Optimization.SHARDED_TOWERS}


def test_with_no_copy_it_says_so_and_the_real_model_is_still_checked_for_seeing_ahead(ran):
    assert (
        "could not be checked" in ran["llama"]["notes"][0]
        and "see the later ones" in ran["bert"]["error"]
    )


@pytest.mark.parametrize("name", SWITCHED)
def test_a_disabled_adapter_gives_the_bases_logits(ran, tiny, name):
    tuned, base, grad_norm = ran[name]
    expected = plain.base_model(tiny("llama"))(torch.tensor([[5, 9, 7, 200]])).logits
    torch.testing.assert_close(torch.tensor(base), expected, atol=1e-4, rtol=1e-4)
    assert (torch.tensor(tuned) - expected).abs().max() > 1e-2 and grad_norm > 0


def test_a_module_that_is_trained_whole_cannot_be_disabled(ran):
    assert "cannot be switched off" in ran["copies"][1]


@pytest.mark.parametrize(
    ("has_experts", "moved_by", "refused"),
    [(True, 3e-4, False), (True, 2e-2, True), (False, 3e-4, True)],
)
def test_rounding_in_experts_is_not_taken_for_a_pack_that_leaks(has_experts, moved_by, refused):
    """In fp16, where a loss is rounded to 1e-3 of itself."""
    recipe = load_recipe("quickstart", ["data.packing=true", "model.dtype=fp16"])
    losses = iter([5.0, 5.0 * (1 + moved_by), 5.0])  # after one first row, after another, and alone
    with pytest.raises(UserError, match="not kept apart") if refused else nullcontext():
        check_loaded_model(
            SimpleNamespace(recipe=recipe, verdict=None), lambda example: next(losses), has_experts
        )
    assert next(losses, None) is None


def test_experts_are_proven_in_padded_tiles_too_which_a_cpu_would_not_take(tiny, monkeypatch):
    padded_tiles = experts.padded_tiles
    monkeypatch.setattr(experts, "padded_tiles", lambda *given: list(padded_tiles(*given))[1:])
    model = tiny("qwen3_moe")
    assert Optimization.GROUPED_EXPERTS in verdict(model, "train.micro_batch=2").dropped
