"""A run's model for llama.cpp and Ollama. llama.cpp's own scripts write the files."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from peft import LoraConfig
from peft.utils.other import get_pattern_key
from safetensors.torch import save_file

from safetune.checkpoint.saved import SavedRun
from safetune.cluster.ranks import ALONE
from safetune.data.chat.stops import stop_tokens
from safetune.disk import new_folder, read_json, write_json
from safetune.errors import SafetuneError, UserError
from safetune.export import side_files
from safetune.model.adapters.init_from import saved_config
from safetune.model.adapters.tensors import ADAPTER_FILE, PREFIX, saved_tensors
from safetune.model.generation_config import generation_values
from safetune.model.hub import model_folder
from safetune.recipe.schema import Recipe
from safetune.resolve.job import Job
from safetune.results.merge import merge, write_rounded_base
from safetune.results.modelfile import modelfile, ollama_can_prompt
from safetune.run import is_checkpoint

CONVERTED = "auto", "f32", "f16", "bf16", "q8_0"  # the types that the converter writes itself
OTHERS = r"i?q[1-6]_\w+"
WEIGHT_FILES = (
    r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|onnx(_data)?|gguf|tflite|ot|npz|mlmodel)"
    r"(\.index\.json)?$"
)
MERGE_IT = "Leave --adapter out, so that it is merged."


@dataclass(frozen=True)
class LlamaCpp:
    checkout: Path
    quantizer: str | None

    def script(self, name: str, *arguments: object) -> None:
        self.run(sys.executable, self.checkout / name, *arguments)

    def run(self, *command: object) -> None:
        paths = filter(None, [str(self.checkout / "gguf-py"), os.environ.get("PYTHONPATH")])
        env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        done = subprocess.run(
            list(map(str, command)),
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if done.returncode:
            last = "\n".join(done.stderr.strip().splitlines()[-6:])
            name = Path(str(command[1] if command[0] == sys.executable else command[0])).name
            raise SafetuneError(f"llama.cpp's {name} failed:\n{last}")


def find_llama_cpp(given: str | Path | None, kind: str) -> LlamaCpp:
    checkout = Path(given or os.environ.get("LLAMA_CPP") or "llama.cpp").expanduser().absolute()
    if not (checkout / "convert_hf_to_gguf.py").is_file():
        cure = "Clone github.com/ggml-org/llama.cpp, and give its folder as --llama-cpp. It need not be built."
        raise UserError(f"{checkout} has no convert_hf_to_gguf.py. {cure}")
    if find_spec("sentencepiece") is None:
        raise UserError(
            "llama.cpp's converter needs sentencepiece. Run `pip install sentencepiece`."
        )
    if kind not in CONVERTED and not re.fullmatch(OTHERS, kind):
        raise UserError(
            f"--quantize: {kind} is unknown. Give {', '.join(CONVERTED)}, or a type such as q4_k_m."
        )
    quantizer = shutil.which("llama-quantize") or shutil.which(
        "llama-quantize", path=checkout / "build/bin"
    )
    if kind not in CONVERTED and not quantizer:
        raise UserError(
            f"--quantize {kind} needs llama-quantize on the PATH. Install llama.cpp, or give q8_0."
        )
    return LlamaCpp(checkout, quantizer)


def write_gguf(
    recipe: Recipe, source: Path, target: Path, checkout: str | Path | None, apart: bool, kind: str
) -> str:
    """Returns how to serve it."""
    tools, is_whole = (
        find_llama_cpp(checkout, kind := kind.lower()),
        recipe.adapter.method == "none",
    )
    if (apart and is_whole) or (is_checkpoint(source) and (apart or is_whole)):
        raise UserError(
            f"{source} is no adapter's folder. {'Give a finished run, with no --adapter.' if is_whole else MERGE_IT}"
        )
    own = (
        {"model": {"path": str(source)}}
        if is_whole
        else {}
        if is_checkpoint(source)
        else {"adapter.init_from": str(source)}
    )
    job = SavedRun(
        recipe.changed(own), source if is_checkpoint(source) else None, ALONE
    ).as_trained()
    if not (job.modality.generates and job.modality.decoder_only):
        raise UserError(
            "llama.cpp and Ollama serve a decoder-only model that writes text, which this is not."
        )
    if apart and recipe.model.config:
        raise UserError(f"model.config changed the base, which an adapter cannot carry. {MERGE_IT}")
    for_ollama = ollama_can_prompt(job.base.config.model_type, job.tokenizer, recipe.data)
    with new_folder(target, replace=False) as folder:
        scratch = folder / "transformers"
        if apart:
            write_plain_lora(source, folder / "peft")
            if job.recipe.model.quantize == "none":
                _link_base(job, scratch)
            else:
                write_rounded_base(job, source, scratch)
            tools.script(
                "convert_lora_to_gguf.py",
                folder / "peft",
                "--base",
                scratch,
                "--outfile",
                folder / "adapter.gguf",
            )
        elif not is_whole:
            merge(recipe, source, scratch)
        stops = stop_tokens(job.tokenizer, generation_values(job.base).get("eos_token_id"))
        _convert(tools, source if is_whole else scratch, folder / "model.gguf", kind, _closer(job))
        for made in scratch, folder / "peft":
            shutil.rmtree(made, ignore_errors=True)
        if for_ollama:
            text = modelfile(job.tokenizer, recipe.data.prompt_template, stops, apart)
            (folder / "Modelfile").write_text(text, encoding="utf-8")
        files = {"-m": "model.gguf", "--lora": "adapter.gguf"}
        flags = [
            f"{flag} {shlex.quote(str(target / name))}"
            for flag, name in files.items()
            if (folder / name).exists()
        ]
    ollama = f"ollama create tuned -f {shlex.quote(str(target / 'Modelfile'))}"
    towers = (
        "It reads only text: llama.cpp takes a vision tower from a file of its own.\n"
        if job.modality.towers()
        else ""
    )
    server = f"llama-server --jinja {' '.join(flags)}"
    if not for_ollama:
        reason = (
            "Ollama writes this family's prompts by a rule of its own, which is not training's."
        )
        return f"{towers}{reason} Serve it with:\n    {server}"
    return f"{towers}Serve it with either of:\n    {server}\n    {ollama} && ollama run tuned"


def _closer(job: Job) -> int | None:
    """The token with which the chat template closes a turn, if it is not the end token."""
    return next(iter(stop_tokens(job.tokenizer, None)[1:]), None)


def _convert(tools: LlamaCpp, model: Path, path: Path, kind: str, closer: int | None) -> None:
    tools.script(
        "convert_hf_to_gguf.py",
        model,
        "--outfile",
        path,
        "--outtype",
        kind if kind in CONVERTED else "auto",
    )
    draft = path.with_name("draft.gguf")
    if kind not in CONVERTED:
        tools.run(tools.quantizer, path, draft, kind)
        draft.replace(path)
    if closer is not None:  # llama.cpp reads no generation config
        tools.script(
            "gguf-py/gguf/scripts/gguf_new_metadata.py",
            path,
            draft,
            "--special-token-by-id",
            "eot",
            closer,
            "--force",
        )
        draft.replace(path)


def _link_base(job: Job, folder: Path) -> None:
    """The base's weights, with the tokenizer and the chat template that training used."""
    folder.mkdir()
    for path in model_folder(job.recipe.model, weights=True).iterdir():
        if re.search(WEIGHT_FILES, path.name) or path.name == "config.json":
            (folder / path.name).symlink_to(path.resolve())
    side_files.write_serving_files(job.base, job.modality, job.tokenizer, folder)


def write_plain_lora(source: Path, folder: Path) -> None:
    """llama.cpp scales every layer by one alpha over its rank, so any other scaling goes into B."""
    config, tensors = saved_config(source), saved_tensors(source)
    others = [name for name in tensors if not name.endswith((".lora_A.weight", ".lora_B.weight"))]
    if not isinstance(config, LoraConfig) or config.use_dora or config.target_parameters or others:
        raise UserError(
            f"llama.cpp takes only plain LoRA on linear layers as an adapter, and {source} is more. {MERGE_IT}"
        )
    values = {name: stored.whole().float() for name, stored in tensors.items()}
    for name in (name for name in values if name.endswith(".lora_B.weight")):
        layer, rank = (
            name.removeprefix(PREFIX).removesuffix(".lora_B.weight"),
            values[name].shape[1],
        )
        alpha = config.alpha_pattern.get(
            get_pattern_key(config.alpha_pattern, layer), config.lora_alpha
        )
        values[name] = values[name] * (
            alpha / config.lora_alpha * (rank**0.5 if config.use_rslora else 1)
        )
    folder.mkdir()
    save_file(values, folder / ADAPTER_FILE)
    write_json(folder / "adapter_config.json", read_json(source / "adapter_config.json"))
