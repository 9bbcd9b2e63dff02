"""Runs llama.cpp's own scripts, which write the GGUF files."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from safetune.errors import SafetuneError, UserError

CONVERTER_TYPES = "auto", "f32", "f16", "bf16", "q8_0"  # the converter writes these itself
QUANTIZER_TYPES = re.compile(r"i?q[1-6]_\w+")  # these need llama-quantize
ERROR_LINES = 6


@dataclass(frozen=True)
class LlamaCpp:
    """A checkout of llama.cpp, which need not be built, and its quantizer if there is one."""

    checkout: Path
    quantizer: str | None

    def convert_model(self, model: Path, path: Path, kind: str, end_of_turn: int | None) -> None:
        """Write a transformers folder as a GGUF file of this type, such as q4_k_m."""
        needs_quantizer = kind not in CONVERTER_TYPES
        converted_kind = "auto" if needs_quantizer else kind
        self._script("convert_hf_to_gguf.py", model, "--outfile", path, "--outtype", converted_kind)

        draft = path.with_name("draft.gguf")
        if needs_quantizer:
            self._run("llama-quantize", self.quantizer, path, draft, kind)
            draft.replace(path)
        if end_of_turn is not None:  # llama.cpp reads no generation config
            options = ["--special-token-by-id", "eot", end_of_turn, "--force"]
            self._script("gguf-py/gguf/scripts/gguf_new_metadata.py", path, draft, *options)
            draft.replace(path)

    def convert_adapter(self, adapter: Path, base: Path, path: Path) -> None:
        self._script("convert_lora_to_gguf.py", adapter, "--base", base, "--outfile", path)

    def _script(self, name: str, *arguments: object) -> None:
        script = self.checkout / name
        self._run(script.name, sys.executable, script, *arguments)

    def _run(self, name: str, *command: object) -> None:
        """Run one of llama.cpp's programs. If it fails, raise its last lines under `name`."""
        python_path = str(self.checkout / "gguf-py")
        if os.environ.get("PYTHONPATH"):
            python_path += os.pathsep + os.environ["PYTHONPATH"]
        done = subprocess.run(
            [str(word) for word in command],
            env=os.environ | {"PYTHONPATH": python_path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if done.returncode:
            last_lines = "\n".join(done.stderr.strip().splitlines()[-ERROR_LINES:])
            raise SafetuneError(f"llama.cpp's {name} failed:\n{last_lines}")


def find_llama_cpp(given: str | Path | None, kind: str) -> LlamaCpp:
    """Return the checkout, once it is clear that it can write a file of this type."""
    checkout = Path(given or os.environ.get("LLAMA_CPP") or "llama.cpp").expanduser().absolute()
    if not (checkout / "convert_hf_to_gguf.py").is_file():
        raise UserError(
            f"{checkout} has no convert_hf_to_gguf.py. Clone github.com/ggml-org/llama.cpp, and "
            "give its folder as --llama-cpp. It need not be built."
        )
    if find_spec("sentencepiece") is None:
        raise UserError(
            "llama.cpp's converter needs sentencepiece. Run `pip install sentencepiece`."
        )

    quantizer = shutil.which("llama-quantize")
    if quantizer is None:
        quantizer = shutil.which("llama-quantize", path=checkout / "build/bin")
    if kind not in CONVERTER_TYPES:
        if not QUANTIZER_TYPES.fullmatch(kind):
            raise UserError(
                f"--quantize: {kind} is unknown. "
                f"Give {', '.join(CONVERTER_TYPES)}, or a type such as q4_k_m."
            )
        if not quantizer:
            raise UserError(
                f"--quantize {kind} needs llama-quantize on the PATH. "
                "Install llama.cpp, or give q8_0."
            )
    return LlamaCpp(checkout, quantizer)
