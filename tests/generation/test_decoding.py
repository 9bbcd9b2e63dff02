"""The decoding loop and its draws, on plain models in this process."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers as hf
from models import CONFIGS, LLAMA, VOCABULARY
from support.statistics import LEAST_P_VALUE, p_value

from safetune.cluster.ranks import ALONE
from safetune.compat.generate import generate_with, padding_not_looked_for
from safetune.compat.kv_cache import cache_with_room
from safetune.generation.decoding import Batch, DecodingRow
from safetune.generation.draws import draw_tokens
from safetune.generation.requests import Decoding, Request, as_prompt
from safetune.generation.row_selection import TRIAL_STEPS, can_select_rows

END_TOKENS = list(range(2, 16))  # many, so that rows end early and apart
PROMPTS = [[40, 41, 42, 43, 44, 45, 46, 47, 48], [50, 51], [50, 51], [60, 61, 62], [50, 51]]
FAMILIES = CONFIGS | {
    "lfm2": lambda: hf.Lfm2Config(**LLAMA, layer_types=["conv", "full_attention"]),
    "recurrent_gemma": lambda: hf.RecurrentGemmaConfig(
        **LLAMA, block_types=["recurrent", "attention"], lru_width=40, attention_window_size=8
    ),
}


def model_of(family):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(FAMILIES[family]()).eval()


@torch.no_grad()
def generate(model, prompts, loop, steps=TRIAL_STEPS):
    rows = [torch.from_numpy(prompt.input_ids) for prompt in prompts]
    padded = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
    inputs = {"input_ids": padded(rows), "attention_mask": padded(list(map(torch.ones_like, rows)))}
    with cache_with_room(), padding_not_looked_for():
        return generate_with(loop, model, **inputs, max_new_tokens=steps, pad_token_id=2)


def answer(model, prompts, decodings, selects_rows=True, on_tokens=None):
    """Return the completions, and the shape of the ids in each call of the model."""
    rows = [
        DecodingRow(index, Request(as_prompt(ids), decoding), decoding.max_new_tokens)
        for index, (ids, decoding) in enumerate(zip(prompts, decodings, strict=True))
    ]
    batch = Batch(rows, max(row.limit for row in rows), END_TOKENS, ALONE, selects_rows, on_tokens)
    shapes = []
    embedding = model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape))):
        generate(model, [row.request.prompt for row in rows], batch.decode, batch.steps)
    return [row.completion for row in rows], shapes


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "lfm2"])
def test_a_row_of_a_batch_is_what_it_would_be_alone(family):
    model = model_of(family)
    decodings = [
        Decoding(30, temperature=0.7, seed="a"),
        Decoding(4),
        Decoding(30, temperature=1.5, seed="b"),
        Decoding(25, temperature=1, top_p=0.8, seed="c"),
        Decoding(30, temperature=1.5, seed="d"),
    ]
    completions, shapes = answer(model, PROMPTS, decodings)
    for ids, decoding, found in zip(PROMPTS, decodings, completions, strict=True):
        (alone,), _ = answer(model, [ids], [decoding], selects_rows=False)
        assert (found.ids, found.ended) == (alone.ids, alone.ended)
        assert found.ended == (found.ids[-1] in END_TOKENS)
        assert found.ended or len(found.ids) == decoding.max_new_tokens

        logits = model(torch.tensor([ids + found.ids])).logits[0, len(ids) - 1 : -1]
        logits = logits / (decoding.temperature or 1)
        if decoding.top_p < 1:
            logits = hf.TopPLogitsWarper(decoding.top_p)(None, logits)
        expected = logits.log_softmax(1)[range(len(found.ids)), found.ids]
        assert found.log_probs == pytest.approx(expected.tolist(), abs=1e-4)

    assert completions[2].ids != completions[4].ids
    assert shapes[:2] == [(3, 9), (5, 1)]  # three prompts are read, for five rows
    assert shapes[-1][0] < 4


def test_penalties_are_transformers_own_after_rows_have_left():
    model = model_of("llama")
    unpenalised, _ = answer(model, PROMPTS, [Decoding(12)] * 5)
    model.generation_config.update(repetition_penalty=3.0, suppress_tokens=[unpenalised[0].ids[0]])
    limits = [12, 2, 12, 12, 5]
    completions, _ = answer(model, PROMPTS, list(map(Decoding, limits)))
    for ids, limit, found in zip(PROMPTS, limits, completions, strict=True):
        expected = model.generate(
            torch.tensor([ids]), max_new_tokens=limit, eos_token_id=END_TOKENS
        )
        assert found.ids == expected[0, len(ids) :].tolist()
    assert completions[0].ids != unpenalised[0].ids
    assert answer(model, PROMPTS, [Decoding(12, reshaped=False)] * 5)[0] == unpenalised


def test_a_hook_sees_each_token_and_stops_a_row():
    model = model_of("llama")
    decodings = [Decoding(20, temperature=1, seed=seed) for seed in range(5)]
    whole, _ = answer(model, PROMPTS, decodings)
    longest = max(range(5), key=lambda index: len(whole[index].ids))
    seen = []

    def stop_the_longest(tokens):
        seen.append(tokens)
        return [longest, 99] if len(seen) == 2 else []

    completions, _ = answer(model, PROMPTS, decodings, on_tokens=stop_the_longest)
    for index, found in enumerate(completions):
        assert found.ids == [tokens[index] for tokens in seen if index in tokens]
        assert found.ids == whole[index].ids[: 2 if index == longest else None]
    assert not completions[longest].ended


def test_rows_are_selected_only_where_that_changes_nothing(monkeypatch):
    llama = partial(generate, model_of("llama"))
    assert can_select_rows(llama, can_pad=True)
    assert not can_select_rows(partial(generate, model_of("recurrent_gemma")), can_pad=False)

    select = hf.DynamicCache.reorder_cache
    monkeypatch.setattr(
        hf.DynamicCache, "reorder_cache", lambda cache, rows: select(cache, rows.flip(0))
    )
    assert not can_select_rows(llama, can_pad=False)


def test_draws_follow_the_distribution():
    count = 10_000
    logits = 2 * torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(0))
    generators = [np.random.default_rng(0)] * count

    def drawn(**options):
        return draw_tokens(logits.expand(count, -1), [Decoding(**options)] * count, generators)[0]

    expected = (logits / 0.8).softmax(0).expand(count, -1)
    assert p_value(expected, drawn(temperature=0.8)) > LEAST_P_VALUE
    for wrong in drawn(temperature=0.95), drawn(temperature=0.8, top_p=0.9), drawn():
        assert p_value(expected, wrong) < LEAST_P_VALUE
    assert set(drawn(temperature=1e-60).tolist()) == {int(logits.argmax())}
