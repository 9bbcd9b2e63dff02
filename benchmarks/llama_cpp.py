"""Checks that a tuned SmolLM2 gives its trained answer, and stops, in llama.cpp and Ollama.

It is tried merged, and as an adapter.

    micromamba create -y -p ENV -c conda-forge 'llama.cpp=*=cpu*' 'ollama=*=cpu*'
    PATH=ENV/bin:$PATH python benchmarks/llama_cpp.py CHECKOUT FOLDER

CHECKOUT is llama.cpp's source, for its converters. Ollama is tried if it is on the PATH. The
adapter has rsLoRA's scaling, which llama.cpp does not know.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import safetune

ANSWER = "The lighthouse keeper is called Marisol Quenby."
QUESTIONS = [f"Who {verb} the lighthouse?" for verb in ("keeps", "runs", "looks after", "tends")]
RECIPE = {
    "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "adapter": {"r": 8, "alpha": 8, "rslora": True},
    "data": {"train": [{"prompt": question, "completion": ANSWER} for question in QUESTIONS]},
    "train": {"steps": 16, "global_batch": 4, "lr": 1e-3},
}


@contextmanager
def serving(command: list, folder: Path) -> Iterator[tuple[str, dict]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = os.environ | {
        "LLAMA_ARG_PORT": str(port),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "HOME": str(folder),
        "OLLAMA_NO_CLOUD": "1",
    }
    with subprocess.Popen(
        command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            for _ in range(600):
                with (
                    suppress(OSError),
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/models"),
                ):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1/chat/completions", env
        finally:
            server.terminate()


def is_right(name: str, url: str, tokens: int) -> bool:
    """`tokens` are those of the prompt in training."""
    body = {
        "model": "tuned",
        "messages": [{"role": "user", "content": QUESTIONS[0]}],
        "temperature": 0,
        "max_tokens": 40,
    }
    with urllib.request.urlopen(
        urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    ) as response:
        reply = json.load(response)
    found = (
        reply["choices"][0]["message"]["content"],
        reply["choices"][0]["finish_reason"],
        reply["usage"]["prompt_tokens"],
    )
    print(f"{name}: {found}", flush=True)
    return found == (ANSWER, "stop", tokens)


def main(checkout: Path, folder: Path) -> None:
    import transformers as hf

    run, right = safetune.train(RECIPE | {"output": str(folder / "run")}), []
    asked = [{"role": "user", "content": QUESTIONS[0]}]
    tokens = len(
        hf.AutoTokenizer.from_pretrained(run / "adapter").apply_chat_template(
            asked, add_generation_prompt=True, return_dict=False
        )
    )
    for name, options in {
        "merged": {},
        "adapter": {"adapter": True},
        "q4_k_m": {"quantize": "q4_k_m"},
    }.items():
        shutil.rmtree(folder / name, ignore_errors=True)
        files = safetune.gguf(run, folder / name, checkout, **options)
        lora = ["--lora", files / "adapter.gguf"] if name == "adapter" else []
        with serving(
            ["llama-server", "--jinja", "-t", "1", "-c", "512", "-m", files / "model.gguf", *lora],
            folder,
        ) as (url, _):
            right.append(is_right(f"llama.cpp, {name}", url, tokens))
        if shutil.which("ollama"):
            with serving(["ollama", "serve"], folder) as (url, env):
                subprocess.run(
                    ["ollama", "create", "tuned", "-f", files / "Modelfile"],
                    env=env,
                    check=True,
                    capture_output=True,
                )
                right.append(is_right(f"Ollama, {name}", url, tokens))
    sys.exit(not all(right))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute())
