"""`chat` and `serve` on two ranks, with OpenAI's own client. The rows are model-written."""

import base64
import http.client
import json
import os
import queue
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import peft
import psutil
import pytest
from models import byte_tokenizer, write_rows
from support import forks, jobs, plain

import safetune

TOOLS = [{"type": "function", "function": {"name": "look"}}]
LOOK = {"type": "function", "function": {"name": "look", "arguments": {"at": 7}}}
PROMPTS = [f"Say {n}" + "!" * (n % 7) for n in range(20)]
TOKENS = 12
KEY = "open sesame"


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


ROWS = [
    {"messages": [user("Look"), assistant("") | {"tool_calls": [LOOK]}], "tools": TOOLS},
    {"messages": [user("Hi"), assistant("Hello you")]},
]


def chat_here(run, turns, options=None):
    from safetune.api.saved_weights import recipe_for_inference
    from safetune.jobs.talk import chat

    recipe, checkpoint = recipe_for_inference(run, (), False)
    options = {"max_new_tokens": TOKENS, "turns": turns} | (options or {})
    return jobs.run_here(chat, recipe, checkpoint=checkpoint, **options)


def chat_and_generate(run, rows_file):
    """Return a conversation, and what `generate` answers to each of its beginnings."""
    turns = ["Hi", "", "Say 1", "x" * 2000, "Say 2", "/clear", "Say 3"]
    said = chat_here(run, turns, {"system": "Be"})
    if jobs.ranks_here().first:
        write_rows(rows_file, [{"messages": m} for m in (said[:1], said[:3], said[:5], said[6:7])])
    jobs.ranks_here().gather(None)
    options = {"rows": rows_file, "system": "Be", "max_new_tokens": TOKENS}
    return said, jobs.generate(run, None, options=options)


def answers_while_sharded(run):
    """Switch the adapter off and on, where each token gathers the weights again."""
    from safetune.api.saved_weights import recipe_for_inference
    from safetune.checkpoint.saved import SavedRun
    from safetune.execution.batching import Batching
    from safetune.serving.answerer import Answerer
    from safetune.serving.orders import Finished, Order, Refused, Ticket

    answers = []

    def front_end():
        for base in False, True, False:
            events = queue.SimpleQueue()
            order = Order(TOKENS, 0, 1, "0", [user(PROMPTS[1])], without_adapter=base)
            answerer.submit(Ticket(order, events.put))
            event = events.get()
            while not isinstance(event, Finished | Refused):
                event = events.get()
            answers.append(event.text)

    saved = SavedRun(*recipe_for_inference(run, (), False), jobs.ranks_here())
    with saved.loaded(saved.as_trained()) as tuner:
        watchdog = SimpleNamespace(signal=None, note_progress=lambda: None)
        answerer = Answerer(tuner, Batching(None, 4096), watchdog)
        answerer.run(front_end)
    return answers


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("talking")
    rows = write_rows(folder / "rows.jsonl", ROWS)
    sections = {"adapter": {"r": 16}, "train": {"steps": 70, "global_batch": 2, "lr": 5e-3}}
    recipe = jobs.write_recipe(folder / "mine.yaml", tiny("llama"), rows, **sections)
    run = str(folder / "mine")
    prompts = write_rows(folder / "prompts.jsonl", [{"messages": [user(p)]} for p in PROMPTS])

    def generated(**options):
        return jobs.generate, run, None, None, None, {"max_new_tokens": TOKENS} | options

    calls = {
        "train": (jobs.train, recipe),
        "tuned": generated(rows=prompts),
        "base": generated(rows=prompts, base=True),
        "drawn": generated(rows=prompts, temperature=1.5, top_p=0.9, seed=3),
        "sharded": (answers_while_sharded, run),
        "chat": (chat_and_generate, run, str(folder / "chats.jsonl")),
    }
    results = {name: found[0] for name, found in jobs.on_ranks(2, folder, calls).items()}
    for name in "tuned", "base", "drawn":
        results[name] = [row["answer"] for row in results[name]]
    return SimpleNamespace(run=run, folder=folder, **results)


@contextmanager
def serving(run, log, *words, env=None):
    """Run `safetune serve` on the loopback, until the block ends. `env` needs a new process."""
    words = ["serve", str(run), "--port", "0", "--api-key", KEY, "--num_gpus", "2", *words]
    with log.open("w") as file:
        if env or not forks.is_standing_in():
            options = {"env": os.environ | (env or {}), "stdout": file, "stderr": file}
            process = subprocess.Popen([jobs.BIN / "safetune", *words], **options)
        else:
            process = forks.ForkedProcess("safetune", words, dict(os.environ), file, file)
    try:
        while not re.search(r":(\d+)/v1", log.read_text()):
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        port = int(re.search(r":(\d+)/v1", log.read_text())[1])
        url = f"http://127.0.0.1:{port}/v1"
        with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120) as client:
            yield SimpleNamespace(client=client, port=port, log=log, process=process)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0, log.read_text()
        assert "Traceback" not in log.read_text()
    finally:
        if process.poll() is None:
            process.send_signal(signal.SIGTERM)
            process.wait(30)
        process.kill()


@pytest.fixture(scope="module")
def server(ran):
    with serving(ran.run, ran.folder / "serve.log") as started:
        yield started


def ask(server, text, **fields):
    fields = {"model": "mine", "max_tokens": TOKENS, "messages": [user(text)]} | fields
    return server.client.chat.completions.create(**fields)


def answer_to(server, text, **fields):
    if not fields.get("stream"):
        return ask(server, text, **fields).choices[0].message.content
    return "".join(chunk.choices[0].delta.content or "" for chunk in ask(server, text, **fields))


def post(server, body, path="/v1/chat/completions", key=KEY):
    """Send bytes as they are, and return the status and the error's message."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    connection.request("POST", path, body, {"Authorization": f"Bearer {key}"})
    response = connection.getresponse()
    content = json.loads(response.read())
    connection.close()
    return response.status, content.get("error", {}).get("message")


def test_chat_gives_generates_answers_with_its_history(ran):
    said, generated = ran.chat
    assert [message["content"] for message in said[::2]] == ["Hi", "Say 1", "Say 2", "Say 3"]
    assert [message["content"] for message in said[1::2]] == [row["answer"] for row in generated]


def test_a_model_that_stays_sharded_answers_with_and_without_its_adapter(ran):
    assert ran.sharded == [ran.tuned[1], ran.base[1], ran.tuned[1]] and len(set(ran.sharded)) == 2


def test_the_run_and_its_base_are_listed(ran, server):
    assert [model.id for model in server.client.models.list()] == ["mine", "base"]
    assert server.client.models.retrieve("base").id == "base"
    assert f"Using {ran.run}/adapter: step 70 of 70." in server.log.read_text()


def test_an_answer_ends_where_the_model_or_the_request_says(server):
    whole = ask(server, "Hi", user="me")
    assert whole.choices[0].message.content == "Hello you"
    assert whole.choices[0].finish_reason == "stop"
    prompt_tokens = len("### User:\nHi\n\n### Assistant:\n")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt_tokens, 10)
    cut = ask(server, "Hi", max_tokens=3).choices[0]
    assert (cut.message.content, cut.finish_reason) == ("Hel", "length")
    assert answer_to(server, "Hi", stop=["o y"], stream=True) == "Hell"
    assert "for 'me'" in server.log.read_text()


def test_a_stream_comes_token_by_token(server):
    *chunks, last = ask(server, "Hi", stream=True, stream_options={"include_usage": True})
    pieces = [chunk.choices[0].delta.content for chunk in chunks]
    assert pieces == ["", *"Hello", " y", "o", "u", None]
    assert chunks[-1].choices[0].finish_reason == "stop" and last.usage.completion_tokens == 10


def test_a_tool_is_called_and_its_result_is_taken(server):
    choice = ask(server, "Look", tools=TOOLS, max_tokens=80).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("look", {"at": 7})

    fields = {"model": "mine", "messages": [user("Look")], "tools": TOOLS, "max_tokens": 80}
    with server.client.chat.completions.stream(**fields) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "Seen"}
    after = ask(server, "", messages=[user("Look"), choice.message, result], tools=TOOLS)
    shown = f"### Tools:\n{json.dumps(TOOLS)}\n\n### User:\nLook\n\n### Assistant:\nCall: "
    shown += json.dumps(LOOK["function"]) + "$\n### Tool:\nSeen\n\n### Assistant:\n"
    assert after.usage.prompt_tokens == len(shown)


def test_draws_follow_the_seed_as_generates_do(ran, server):
    options = {"temperature": 1.5, "top_p": 0.9, "seed": 3}
    first, second = ask(server, PROMPTS[0], n=2, **options).choices
    assert first.message.content == ran.drawn[0] != second.message.content


def test_a_text_is_continued_as_plain_peft_continues_it(ran, server, tiny):
    model = peft.PeftModel.from_pretrained(plain.base_model(tiny("llama")), f"{ran.run}/adapter")
    tokenizer = byte_tokenizer()
    texts = ["Once", "### User:\nHi\n\n### Assistant:\nHello"]
    expected = []
    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids
        new = model.generate(input_ids=ids, max_new_tokens=6)[0, ids.shape[1] :]
        expected.append(tokenizer.decode(new[new != 2]))
    found = server.client.completions.create(model="mine", prompt=texts, max_tokens=6)
    assert [choice.text for choice in found.choices] == expected and expected[1] == " you"
    chunks = server.client.completions.create(model="mine", prompt=texts[1], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " you"


def body(**fields):
    return json.dumps({"model": "mine", "messages": [user("Hi")]} | fields).encode()


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
# A body, the status that it gets, and words of the message.
MISTAKES = [
    (b"{not json", 400, "not JSON"),
    (b"\xff\xfe", 400, "not JSON"),
    (b"[1]", 400, "The request"),
    (b"[" * 100_000, 400, "not JSON"),
    (body(messages=[user("\ud800")]), 400, "not JSON"),
    (body(messages=[]), 400, "messages"),
    (body(messages="Hi"), 400, "messages"),
    (body(messages=[{"role": "king", "content": "Hi"}]), 400, "'king' is unknown"),
    (body(messages=[user({"a": []})]), 400, "content"),
    (body(messages=[user("Hi"), assistant("Ho")]), 400, "nothing to answer"),
    (body(messages=[user("Hi") | {"name": "Ann"}]), 400, "does not show it"),
    (body(messages=[user([IMAGE])]), 400, "reads only text"),
    (body(messages=[user("x" * 5000)], stream=True), 400, "context is 1,024"),
    (body(messages=[user("x" * 2**22)]), 413, "2 MiB"),
    (body(model="other"), 404, "There are: mine, base"),
    (body(max_tokens=0), 400, "max_tokens"),
    (body(max_tokens=10**9), 400, "context"),
    (body(temperature="hot"), 400, "temperature"),
    (body(tools=[{"type": "function"}]), 400, "tools.function"),
    (body(tools=TOOLS, tool_choice="required"), 400, "tool_choice"),
    (body(frequency_penalty=0.5), 400, "frequency_penalty is not supported"),
    (body(logprobs=True), 400, "logprobs is not supported"),
    (body(response_format={"type": "json_object"}), 400, "response_format is not supported"),
]


def test_twenty_clients_get_their_own_answers_while_mistakes_are_refused(ran, server):
    def one_client(number):
        model = "base" if number % 3 == 0 else "mine"
        return answer_to(server, PROMPTS[number], model=model, stream=number % 2 == 0)

    with ThreadPoolExecutor(len(PROMPTS) + len(MISTAKES)) as pool:
        answers = pool.map(one_client, range(len(PROMPTS)))
        refusals = pool.map(lambda mistake: post(server, mistake[0]), MISTAKES)
    expected = [ran.base[n] if n % 3 == 0 else ran.tuned[n] for n in range(len(PROMPTS))]
    assert list(answers) == expected and len(set(expected)) > 10
    for (status, message), (_, expected_status, words) in zip(refusals, MISTAKES, strict=True):
        assert (status, words in message) == (expected_status, True), message


def test_a_body_of_unknown_length_is_limited_too(server):
    assert post(server, iter([b" " * 2**20] * 3))[0] == 413


def test_values_that_ask_for_nothing_are_taken(server):
    fields = {"frequency_penalty": 0, "logprobs": False, "stop": None, "n": 1, "max_tokens": 1}
    assert post(server, body(**fields)) == (200, None)


def test_every_field_of_openais_is_honoured_or_refused():
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase
    from pydantic import ValidationError

    from safetune.serving.bodies import ChatBody

    others = CompletionCreateParamsBase.__annotations__.keys() - ChatBody.model_fields.keys()
    assert len(others) > 10
    for name in others:
        with pytest.raises(ValidationError, match=name):
            ChatBody.model_validate({"messages": [user("Hi")], name: "anything"})


def test_a_client_that_leaves_frees_its_row(server):
    with ask(server, "Say 1", model="base", max_tokens=900, stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    assert answer_to(server, "Hi") == "Hello you"
    assert int(re.search(r"Stopped an answer at token (\d+)", server.log.read_text())[1]) < 900


def test_the_key_is_needed(server):
    assert post(server, body(), key="wrong")[0] == 401


def test_without_a_key_only_the_loopback_is_served(ran, monkeypatch):
    from starlette.testclient import TestClient

    from safetune.serving.app import Offer, create_app

    monkeypatch.delenv("SAFETUNE_API_KEY", raising=False)
    monkeypatch.setattr("safetune.api.talking.launch", pytest.fail)
    for host in "0.0.0.0", "::", "":
        with pytest.raises(safetune.UserError, match="needs a key"):
            safetune.serve(ran.run, host=host)

    client = TestClient(create_app(Offer({"mine": False}, 1, 1, 1, key=None), pytest.fail))
    statuses = {"localhost:80": 200, "127.0.0.1": 200, "[::1]:80": 200, "elsewhere.example": 403}
    for host, status in statuses.items():
        assert client.get("/v1/models", headers={"Host": host}).status_code == status


def test_a_port_in_use_is_named(ran):
    taken = socket.create_server(("127.0.0.1", 0))
    with taken, pytest.raises(safetune.UserError, match="is in use"):
        safetune.serve(ran.run, port=taken.getsockname()[1], num_gpus=1)


@pytest.mark.long
def test_idle_ranks_neither_time_out_nor_spin(ran, tmp_path):
    with serving(
        ran.run, tmp_path / "log", "train.timeout=8", env={"OMP_NUM_THREADS": "1"}
    ) as idle:
        ranks = psutil.Process(idle.process.pid).children()
        before = [sum(rank.cpu_times()[:2]) for rank in ranks]
        time.sleep(12)
        used = [
            sum(rank.cpu_times()[:2]) - start for rank, start in zip(ranks, before, strict=True)
        ]
        print(f"Seconds of CPU in 12 idle seconds: {used}")
        assert len(used) == 2 and max(used) < 1.2
        assert answer_to(idle, "Hi") == "Hello you"


@pytest.mark.long
@pytest.mark.gpu
def test_it_serves_from_gpus(ran, tmp_path):
    from support import cards

    with serving(ran.run, tmp_path / "log", env=cards.environment(cards.USUAL, 2)) as on_gpus:
        with ThreadPoolExecutor(6) as pool:
            tuned = pool.map(lambda text: answer_to(on_gpus, text), PROMPTS[:3])
            base = pool.map(lambda text: answer_to(on_gpus, text, model="base"), PROMPTS[:3])
        assert (list(tuned), list(base)) == (ran.tuned[:3], ran.base[:3])


@pytest.mark.long
def test_an_embedded_image_is_seen_and_a_file_is_not_read(tmp_path):
    import families
    from support import seeing

    assert not families.write_family("gemma3", tmp_path / "seeing", depth=2, reads="images")
    seeing.picture(1).save(tmp_path / "picture.png")
    encoded = base64.b64encode((tmp_path / "picture.png").read_bytes()).decode()
    options = {"max_new_tokens": TOKENS, "num_gpus": 1}
    expected = safetune.generate(tmp_path / "seeing", "What?", tmp_path / "picture.png", **options)

    def parts(url):
        return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]

    with serving(tmp_path / "seeing", tmp_path / "log", "--name", "mine") as seer:
        assert [model.id for model in seer.client.models.list()] == ["mine"]
        found = ask(seer, parts(f"data:image/png;base64,{encoded}"))
        assert found.choices[0].message.content == expected
        assert found.usage.prompt_tokens > ask(seer, "What?").usage.prompt_tokens
        with pytest.raises(openai.BadRequestError, match="must be a data: URL"):
            ask(seer, parts(str(tmp_path / "picture.png")))
