"""The kinds of job that differ on a card, with the rows and the thin models that they train on."""

import json
import random
from dataclasses import dataclass
from functools import cache

from support import seeing
from support.models import write_rows
from support.thin_models import thin_shape, write_thin_model

LENGTH = 256
# Shipped recipes, whose models these jobs borrow.
LLAMA, GPT2, QWEN_MOE, GPT_OSS = (
    "llama3_1_8b_qlora",
    "gpt2_lora",
    "qwen3_30b_a3b_qlora",
    "gpt_oss_20b_lora",
)
GEMMA, QWEN_VL, T5 = "gemma3_27b_qlora", "qwen2_5_vl_7b_qlora", "flan_t5_xxl_lora"

NF4, FP16, FULL = "model.quantize=nf4", "model.dtype=fp16", "adapter.method=none"
ACTIVATIONS = "memory.offload_activations=true"
WEIGHTS = "zero.offload_params=true"
OPTIMIZER = "zero.offload_optimizer=true"
EXPERT_LORA = "adapter.expert_r=4"
NO_SKIPPED_STEP = "zero.config={fp16: {initial_scale_power: 8}}"
EVERYTHING = (
    "data.eval=0.25",
    "samples=[abc]",
    "train.save_every=2",
)  # evaluating, generating and saving too
# Packed experts wait for their router, and but on the newest cards torch's grouped product waits for its offsets.
EXPERTS = "safetune/model/experts/", "transformers/integrations/moe.py"
FAMILYS_OWN = ("transformers/",)  # where it places images among the tokens, or makes its own masks
ITS_BACKWARD = (
    "deepspeed/runtime/engine.py",
)  # where backward is called, and so where its waits are counted


@dataclass(frozen=True)
class GpuJob:
    ranks: int
    overrides: tuple = ()
    waits: int = 4  # the most in a step of three blocks and two micro-batches
    excused: tuple = ()  # parts of the paths of files whose waits do not count
    tolerance: float = 0.05  # between the plan and the peak
    model: str = LLAMA
    rows: str = "tokens"
    card: str = "a100-40gb"
    quick: bool = False  # whether CI runs it


JOBS = {
    "lora": GpuJob(2, EVERYTHING, quick=True),
    "qlora with every offload": GpuJob(
        2, (NF4, ACTIVATIONS, WEIGHTS, OPTIMIZER), waits=7, quick=True
    ),
    "stage 2, optimizer offloaded": GpuJob(2, ("zero.stage=2", OPTIMIZER), waits=8, quick=True),
    "full tuning in fp16, split rows": GpuJob(
        2, (FULL, FP16, NO_SKIPPED_STEP, "zero.sequence_parallel=2"), waits=5, quick=True
    ),
    "dpo": GpuJob(
        2, ("objective.kind=dpo", ACTIVATIONS, "memory.host_budget=1MiB"), rows="pairs", quick=True
    ),
    "experts in nf4": GpuJob(2, (NF4, EXPERT_LORA), excused=EXPERTS, model=QWEN_MOE, quick=True),
    "images": GpuJob(2, excused=FAMILYS_OWN, model=GEMMA, rows="images", quick=True),
    "qlora": GpuJob(2, (NF4,)),
    "full tuning": GpuJob(2, (FULL, *EVERYTHING)),
    "full tuning with every offload": GpuJob(2, (FULL, ACTIVATIONS, WEIGHTS, OPTIMIZER), waits=7),
    "activations offloaded": GpuJob(2, (ACTIVATIONS,)),
    "weights offloaded": GpuJob(2, (WEIGHTS, *EVERYTHING), waits=5),
    "optimizer offloaded": GpuJob(2, (OPTIMIZER,), waits=8),
    "weights offloaded, and kept for backward": GpuJob(
        2, (WEIGHTS, "zero.reuse_distance=1000000000"), waits=5
    ),
    # DeepSpeed then holds memory by `record_stream`, which no plan can know. The simulated card takes the worst case.
    "with overlap_comm": GpuJob(
        2,
        (WEIGHTS, "zero.config={zero_optimization: {overlap_comm: true}}"),
        excused=("deepspeed/",),
        tolerance=0.15,
    ),
    "full tuning at stage 2, optimizer offloaded": GpuJob(
        2, (FULL, "zero.stage=2", OPTIMIZER), waits=8
    ),
    "packs on a mixture in fp16": GpuJob(
        2, (FP16, NO_SKIPPED_STEP, "data.packing=true"), waits=5, excused=EXPERTS, model=QWEN_MOE
    ),
    "sharded adapters": GpuJob(2, ("zero.resident_adapters=false",)),
    "stage 0": GpuJob(2, ("zero.stage=0",), waits=7),
    "stage 1": GpuJob(2, ("zero.stage=1",), waits=7),
    "stage 2": GpuJob(2, ("zero.stage=2",), waits=7),
    "packs of short rows": GpuJob(2, ("data.packing=true",), rows="short"),
    "long rows": GpuJob(2, (ACTIVATIONS, "memory.attention_tile_tokens=64"), model=GEMMA),
    "dora": GpuJob(2, ("adapter.method=dora",)),
    "a learnt prompt": GpuJob(2, ("adapter.method=prompt",)),
    "new tokens": GpuJob(2, ("model.new_tokens=[abc]", "objective.kind=dpo"), rows="pairs"),
    "dpo from pissa": GpuJob(2, ("objective.kind=dpo", "adapter.init=pissa"), rows="pairs"),
    "reward model": GpuJob(2, ("objective.kind=reward",), rows="pairs"),
    "dropout": GpuJob(2, ("adapter.dropout=0.1",), model=GPT2),
    "images, tower adapted": GpuJob(
        2,
        ("adapter.train_tower=true",),
        excused=FAMILYS_OWN + ITS_BACKWARD,
        model=QWEN_VL,
        rows="images",
    ),
    "encoder-decoder": GpuJob(2, excused=FAMILYS_OWN, model=T5, rows="answers"),
    "one rank": GpuJob(1, EVERYTHING, waits=7),
    "one rank, qlora": GpuJob(1, (NF4,), waits=7),
    "one rank, full tuning": GpuJob(1, (FULL,)),
    "one rank, every offload": GpuJob(1, (ACTIVATIONS, WEIGHTS, OPTIMIZER, *EVERYTHING), waits=7),
    "one rank, mxfp4": GpuJob(1, (EXPERT_LORA,), waits=7, excused=EXPERTS, model=GPT_OSS),
    "t4, qlora": GpuJob(1, (NF4, NO_SKIPPED_STEP), waits=7, card="t4"),
    "b200, dense experts": GpuJob(1, (EXPERT_LORA,), waits=8, model=QWEN_MOE, card="b200"),
    "b200, experts tuned in full": GpuJob(1, (FULL,), waits=5, model=QWEN_MOE, card="b200"),
}


def _tokens(draw, length):
    return {"input_ids": [draw.randrange(3, 250) for _ in range(length)]}


def _text(draw, length):
    return "".join(draw.choices("abcdefgh ", k=length - 1)) + "."


class Inputs:
    """Writes each model and each file of rows once, when it is first asked for."""

    def __init__(self, folder):
        self.folder = folder
        self.rows_file = cache(self._write_rows)
        self._model = cache(lambda shape, name: write_thin_model(json.loads(shape), folder / name))
        self._names = {}

    def model(self, recipe_name):
        shape = json.dumps(
            thin_shape(recipe_name) | {"max_position_embeddings": 1024}, sort_keys=True
        )
        return self._model(shape, self._names.setdefault(shape, recipe_name))

    def _write_rows(self, kind, count=32):
        """The last is as long as can be, so a run begins with the trial of its worst case, as its plan assumes."""
        draw = random.Random(0)
        path = self.folder / f"{kind}-{count}.jsonl"
        lengths = [LENGTH - 10, 90, 150, LENGTH - 30] * (count // 4)
        lengths[-1] = LENGTH
        if kind == "images":
            seeing.write_chats(path, [1, 1, 0, 1] * (count // 4))
            return str(path)
        if kind == "tokens":
            rows = [_tokens(draw, length) for length in lengths]
        elif kind == "short":
            rows = [_tokens(draw, length) for length in [LENGTH] * 4 + [4] * 16 * count]
        elif kind == "pairs":
            sides = "chosen", "rejected"
            rows = [
                {"prompt": _text(draw, 20)} | {side: _text(draw, n - 22) for side in sides}
                for n in lengths
            ]
        elif kind == "answers":
            rows = [
                {"prompt": _text(draw, n - 1), "completion": _text(draw, n - 1)} for n in lengths
            ]
        else:
            assert kind == "captions"
            seeing.picture(0).save(self.folder / "picture.png")
            rows = [{"image": "picture.png", "completion": _text(draw, n - 2)} for n in lengths]
        return write_rows(path, rows)


def write_job(name, inputs, folder):
    """Three steps of a few micro-batches each, at the defaults otherwise."""
    job = JOBS[name]
    recipe = {
        "model": {"path": inputs.model(job.model)},
        "data": {"train": inputs.rows_file(job.rows), "max_length": LENGTH, "shuffle": False},
        "train": {"steps": 3, "global_batch": 2 * job.ranks},
        "output": str(folder / name),
    }
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps(recipe))
    return str(path)
