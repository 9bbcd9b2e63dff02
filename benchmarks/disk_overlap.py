"""How well reading weights from disk hides behind compute, on one CPU rank.

    python benchmarks/disk_overlap.py

A random Llama trains from files that lie in the page cache, so that a step is compute alone. Then
each read is made to wait, as on a disk that needs just as long for a step's bytes. The two take
turns. Perfect overlap gives 7/6, since forward has half of the reads and a third of the compute.
"""

import json
import statistics
import tempfile
import threading
import time
from pathlib import Path

import tokenizers
import torch
import transformers as hf

import safetune
from safetune.zero.extents import StampedFile

SHAPE = {
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 32,
    "num_attention_heads": 6,
    "vocab_size": 2048,
}
ROWS = 8
ROW_TOKENS = 96
ROUNDS = 5


class SlowDisk:
    """Counts the bytes that are read, and serves them one after another at a set rate."""

    def __init__(self):
        self.bytes_read = 0
        self.seconds_per_byte = 0
        self.free_at = 0
        self.lock = threading.Lock()

    def slow_down(self, read_into):
        def slow_read_into(file, out, offset):
            with self.lock:
                self.bytes_read += len(out)
                start = max(self.free_at, time.perf_counter())
                self.free_at = start + len(out) * self.seconds_per_byte
                done_at = self.free_at
            read_into(file, out, offset)
            time.sleep(max(done_at - time.perf_counter(), 0))

        return slow_read_into


def write_job(folder):
    hf.LlamaForCausalLM(hf.LlamaConfig(**SHAPE)).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(folder)
    rows = [{"input_ids": torch.randint(3, 999, [ROW_TOKENS]).tolist()} for _ in range(ROWS)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "model": {"path": str(folder), "dtype": "fp32"},
        "data": {"train": str(folder / "rows.jsonl"), "max_length": ROW_TOKENS},
        "train": {"global_batch": ROWS, "micro_batch_tokens": 2 * ROW_TOKENS},
        "zero": {"offload_params": "disk"},
        "memory": {"preflight": False, "meter": False},
        "output": str(folder / "run"),
    }
    (folder / "job.yaml").write_text(json.dumps(recipe))
    return folder / "job.yaml", rows


def main(folder):
    disk = SlowDisk()
    StampedFile.read_into = disk.slow_down(StampedFile.read_into)
    recipe, rows = write_job(folder)
    tuner = safetune.prepare(recipe)

    def timed_step():
        disk.bytes_read = 0
        began = time.perf_counter()
        tuner.step(rows)
        return time.perf_counter() - began

    timed_step()
    ratios = []
    for _ in range(ROUNDS):
        disk.seconds_per_byte = 0
        alone = timed_step()
        disk.seconds_per_byte = alone / disk.bytes_read
        together = timed_step()
        ratios.append(together / alone)
        print(f"Either alone: {alone:.2f} s. Together: {together:.2f} s, {ratios[-1]:.3f} times")
    weights = (folder / "model.safetensors").stat().st_size
    print(f"Median: {statistics.median(ratios):.3f} times as long")
    print(f"A step of {ROWS} rows reads {disk.bytes_read / weights:.3f} times the weights")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
