"""An embedding and a head larger than a block are gathered in pieces, to the same result."""

from contextlib import closing

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from models import LLAMA, byte_tokenizer, token_rows, write_rows
from support import jobs, plain

from safetune.model.loss.large_vocabulary import TablePiece
from safetune.model.loss.piecewise_loss import _Losses
from safetune.model.loss.transforms import Transform

TOKENS = 20_011
SIZES = LLAMA | {"vocab_size": TOKENS}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SIZES),
    "gemma2": lambda: hf.Gemma2Config(
        **SIZES, head_dim=10, final_logit_softcapping=1.5
    ),  # tied and scaled
    "phi": lambda: hf.PhiConfig(**SIZES, partial_rotary_factor=0.4),  # its head has a bias
}
ROWS = [{key: [t if t < 0 else t * 80 for t in row[key]] for key in row} for row in token_rows(10)]
ROWS[0]["input_ids"][-3:] = ROWS[0]["labels"][-3:] = 259, TOKENS - 1, 260
# Otherwise the bucket would be the largest tensor.
SMALL_BUCKET = "zero.config={zero_optimization: {reduce_bucket_size: 1000}}"
NEW = {"model": {"new_tokens": ["<a>", "<b>"]}}
CASES = {
    "llama": ("llama", {}),
    "gemma2": ("gemma2", {"zero": {"offload_params": True}}),
    "phi": ("phi", {"zero": {"reuse_distance": 10**9}}),
    "new tokens": ("phi", NEW | {"zero": {"resident_adapters": False}}),
    "new tokens, tied": ("gemma2", NEW),
}


def used(recipe):
    """Each way to the head, and the largest tensor that loading and the built-in loss made."""
    from safetune.cluster.ranks import target_of
    from safetune.compat.torch import DispatchMode
    from safetune.recipe.load import load_recipe
    from safetune.resolve.job import resolve
    from safetune.training.tuner import Tuner

    class Largest(DispatchMode):
        elements = 0

        def dispatch(self, op, args, kwargs):
            result = op.call(*args, **kwargs)
            if (
                torch.is_tensor(result)
                and not result.is_meta
                and result.untyped_storage().resizable()
            ):
                self.elements = max(
                    self.elements, result.untyped_storage().nbytes() // result.itemsize
                )
            return result

    ranks = jobs.ranks_here()
    job = resolve(
        load_recipe(recipe, ["memory.meter=false", SMALL_BUCKET]), target_of(ranks)
    ).proven(ranks)
    with Largest() as largest:
        tuner = Tuner(job, ranks)
        steps = [tuner.step(batch) for batch in plain.in_batches(ROWS, 5, 2)]
    with closing(tuner):
        steps.append(
            tuner.step(
                ROWS[:5], lambda logits, targets: F.cross_entropy(logits, targets, reduction="none")
            )
        )
        tuner.policy.transform, transform = (
            None,
            tuner.policy.transform,
        )  # as for a model that needs whole logits
        steps.append(tuner.step(ROWS[5:]))
        tuner.policy.transform = transform
        return {
            "largest": largest.elements,
            "steps": [[step.loss, step.grad_norm] for step in steps],
            "scores": [scores[0] for scores in tuner.score(ROWS[:4])],
            "answer": tuner.generate(ROWS[0]["input_ids"], 3),
        }


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder, calls = tmp_path_factory.mktemp("vocabulary"), {}
    for family, config in CONFIGS.items():
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(config())
        for parameter in model.get_output_embeddings().parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder / family)
        byte_tokenizer().save_pretrained(folder / family)
    for name, (family, sections) in CASES.items():
        rows = write_rows(folder / "rows.jsonl", ROWS)
        calls[name] = (
            used,
            jobs.write_recipe(folder / f"{name}.yaml", folder / family, rows, **sections),
        )
    return folder, jobs.on_ranks(3, folder, calls)


@pytest.mark.parametrize("name", CASES)
def test_every_use_gives_plain_pefts_result(ran, name):
    (family, sections), found = CASES[name], ran[1][name][0]
    layers = ["embed_tokens"] if family == "gemma2" else ["embed_tokens", "lm_head"]
    rows = {layer: [259, 260] for layer in layers}
    model = plain.adapted(
        plain.base_model(ran[0] / family),
        trainable_token_indices=rows if "model" in sections else None,
    )
    for ours, expected in zip(
        found["steps"], plain.train(model, plain.in_batches(ROWS, 5, 4)), strict=True
    ):
        assert ours == pytest.approx(expected, rel=1e-3)
    assert found["scores"] == pytest.approx(
        [-plain.summed_loss(model, row)[0].item() for row in ROWS[:4]], rel=1e-4
    )
    answer = model.generate(
        input_ids=torch.tensor([ROWS[0]["input_ids"]]), max_new_tokens=3, do_sample=False
    )
    assert found["answer"] == answer[0, -3:].tolist()


@pytest.mark.parametrize("name", CASES)
def test_no_rank_ever_makes_a_tensor_of_the_tables_size(ran, name):
    for rank in ran[1][name]:
        assert TOKENS * 40 // 3 <= rank["largest"] < TOKENS * 40 // 2


def test_a_sure_token_keeps_its_small_gradient_in_bf16():
    torch.manual_seed(0)
    table = torch.randn(300, 64).bfloat16()
    hidden, targets = (0.25 * table[[5, 170, 299]]).requires_grad_(), torch.tensor([5, 170, 299])
    pieces = [
        TablePiece(first, table[first : first + 128], None, first == 256) for first in (0, 128, 256)
    ]
    _Losses.apply(pieces, Transform(), hidden, torch.arange(3), targets, True)[0].sum().backward()
    exact = hidden.detach().double().requires_grad_()
    F.cross_entropy(exact @ table.double().T, targets, reduction="sum").backward()
    assert (
        exact.grad.norm() < 0.1
        and ((hidden.grad - exact.grad).norm(dim=1) / exact.grad.norm(dim=1)).max() < 0.1
    )


@pytest.mark.parametrize("token", [-1, 4])
def test_a_token_outside_the_table_is_an_error_and_not_its_neighbour(token):
    with pytest.raises(IndexError):
        for piece in (
            TablePiece(0, torch.ones(2, 3), None, False),
            TablePiece(2, torch.ones(2, 3), None, True),
        ):
            F.embedding(piece.places(torch.tensor([token])), piece.rows)
