"""The client of vLLM, against a small server on the loopback that runs plain PEFT."""

import pytest
import torch
from models import byte_tokenizer
from support import jobs, plain
from support.vllm_server import BASE, serving

from safetune import UserError
from safetune.generation.requests import Decoding
from safetune.generation.vllm import NoServer, VllmClient
from safetune.recipe.load import load_recipe
from safetune.training.server_sampler import check_server

PROMPTS = [([5, 6, 7], Decoding(4, 1.0, seed=1)), ([8], Decoding(6, 0.5, seed=2))]
GRPO = {"kind": "grpo", "rewards": ["json"], "max_new_tokens": 8}


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    plain.adapted(plain.base_model(tiny("llama")), init_lora_weights=False).save_pretrained(folder)
    return folder


def test_a_restarted_server_is_waited_for_and_gets_its_adapter_again(tiny, adapter):
    with serving(tiny("llama")) as server:
        client = VllmClient(f"{server.url}/v1/")
        client.load_adapter("ours", adapter)
        before = client.complete("ours", PROMPTS, 3, [2])
        server.fault = "restarts"
        assert client.complete("ours", PROMPTS, 3, [2]) == before
        assert client.restarts == 1 and len(server.loaded_bytes) == 2
        assert before != client.complete(BASE, PROMPTS, 3, [2])
        assert client.adapter_names() == ["ours"] and client.base_model().name == BASE
        assert [len(group) for group in before] == [3, 3]

    impatient = VllmClient(server.url, patience=0.1)
    impatient.answered_at = 0
    with pytest.raises(NoServer, match="No server answers"):
        impatient.base_model()


def test_given_tokens_are_scored_and_text_is_tokenized(tiny):
    ids = [5, 9, 200, 7]
    log_probs = plain.base_model(tiny("llama"))(torch.tensor([ids])).logits[0].log_softmax(1)
    with serving(tiny("llama")) as server:
        client = VllmClient(server.url)
        whole, start = client.token_log_probs(BASE, [ids, ids[:2]])
        assert client.tokenize(BASE, "ab") == byte_tokenizer()("ab").input_ids
    assert whole == pytest.approx(log_probs[range(3), ids[1:]].tolist(), abs=1e-5)
    assert start == pytest.approx(whole[:1], abs=1e-5)


def test_a_servers_refusal_names_its_cause(tiny, tmp_path, monkeypatch):
    with serving(tiny("llama"), key="secret", max_length=7) as server:
        with pytest.raises(UserError, match=r"status 401.*Set VLLM_API_KEY"):
            VllmClient(server.url).base_model()
        monkeypatch.setenv("VLLM_API_KEY", "secret")
        client = VllmClient(server.url)
        with pytest.raises(UserError, match=r"No adapter found.*objective\.sampler_folder"):
            client.load_adapter("ours", tmp_path / "unseen")
        with pytest.raises(UserError, match="maximum context length is 7"):
            client.complete(BASE, [([5, 6], Decoding(6, 1.0))], 1, [2])
        server.fault = "no token ids"
        with pytest.raises(UserError, match=r"does not answer /v1/completions as vLLM.*token_ids"):
            client.complete(BASE, PROMPTS, 1, [2])


def test_a_server_that_is_down_or_too_short_is_refused_with_its_command(tiny, tmp_path):
    with serving(tiny("llama"), max_length=100) as server:
        objective = GRPO | {"sampler": server.url}
        path = jobs.write_recipe(tmp_path / "job.yaml", "org/model", "rows", objective=objective)
        recipe = load_recipe(path, ["adapter.r=24", "model.quantize=nf4"])
        check_server(recipe, longest=100)
        with pytest.raises(UserError, match=r"takes 100 tokens.*may have 101"):
            check_server(recipe, longest=101)
    with pytest.raises(UserError, match="No server answers") as refusal:
        check_server(recipe)
    assert str(refusal.value).splitlines()[-1].strip() == (
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve org/model --host 127.0.0.1 "
        f"--port {server.url.rpartition(':')[2]} --quantization bitsandbytes "
        "--enable-lora --max-lora-rank 32 --max-model-len 520 "
        "--logprobs-mode processed_logprobs --generation-config vllm"
    )


@pytest.mark.parametrize(
    ("override", "error"),
    [
        ("adapter.method=dora", "cannot work with adapter.method: dora"),
        ("adapter.modules_to_save=[lm_head]", "cannot work with adapter.modules_to_save"),
        ("objective.top_p=0.9", "Set top_p to 1"),
        ("objective.sampler_rows=4", "sampler_rows has no meaning"),
        ("objective.sampler=local", "sampler_ahead has no meaning"),
        ("objective.sampler=http://", "or a server's URL"),
    ],
)
def test_what_a_sampler_cannot_do_is_refused_in_the_recipe(tmp_path, override, error):
    objective = GRPO | {"sampler": "http://localhost:8000", "sampler_ahead": True}
    path = jobs.write_recipe(tmp_path / "job.yaml", "org/model", "rows", objective=objective)
    load_recipe(path)
    with pytest.raises(UserError, match=error):
        load_recipe(path, [override])
