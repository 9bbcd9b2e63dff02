"""The kinds of job that differ on a GPU, with the rows and the thin models that they train on."""

import json
import random
from dataclasses import dataclass
from functools import cache

from models import write_rows

from support import grpo, seeing
from support.thin_models import thin_shape, write_thin_model

LENGTH = 256
# Shipped recipes, whose models these jobs borrow.
LLAMA = "llama3_1_8b_qlora"
GPT2 = "gpt2_lora"
QWEN_MOE = "qwen3_30b_a3b_qlora"
GPT_OSS = "gpt_oss_20b_lora"
GEMMA = "gemma3_27b_qlora"
QWEN_VL = "qwen2_5_vl_7b_qlora"
T5 = "flan_t5_xxl_lora"

DEFAULT = "memory.budget=null"
NF4 = "model.quantize=nf4"
FP16 = "model.dtype=fp16"
FULL = "adapter.method=none"
ACTIVATIONS = "memory.offload_activations=true"
WEIGHTS = "zero.offload_params=true"
OPTIMIZER = "zero.offload_optimizer=true"
EIGHT_BITS = "train.optimizer=adamw_8bit"
KEPT_ATTENTION = "memory.keep_attention=true"
EXPERT_LORA = "adapter.expert_r=4"
NO_SKIPPED_STEP = "zero.config={fp16: {initial_scale_power: 8}}"
# A model is its own teacher here, so only the labels give the first step a gradient.
DISTILL = "objective.kind=distill", "objective.teacher=${model.path}", "objective.label_share=0.5"
GRPO = (
    "objective.kind=grpo",
    f"objective.rewards=['{grpo.reward('varied')}']",
    "objective.generations=2",
    "objective.max_new_tokens=8",
)
# With these a job also evaluates, generates and saves.
EVERYTHING = "data.eval=0.25", "samples=[abc]", "train.save_every=2"

# Experts wait for their router in each of three blocks, two micro-batches and two passes.
ROUTERS = 3 * 2 * 2

# Files whose host waits a job may be excused.
# A family waits where it places images among the tokens, or makes its own masks.
FAMILYS_OWN = ("transformers/",)
# The waits of a family's backward pass are counted where backward is called.
ITS_BACKWARD = ("deepspeed/runtime/engine.py",)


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
    "experts in nf4": GpuJob(2, (NF4, EXPERT_LORA), waits=5 + ROUTERS, model=QWEN_MOE, quick=True),
    "images": GpuJob(2, excused=FAMILYS_OWN, model=GEMMA, rows="images", quick=True),
    "the default layout": GpuJob(2, (DEFAULT, *EVERYTHING), waits=7),
    "the default layout, sharded": GpuJob(2, (DEFAULT, NF4, "zero.stage=3")),
    "the default layout for dpo": GpuJob(2, (DEFAULT, "objective.kind=dpo"), waits=7, rows="pairs"),
    "attention kept, a plain block, prefetch 2": GpuJob(
        2,
        (ACTIVATIONS, WEIGHTS, KEPT_ATTENTION, "memory.plain_blocks=1", "zero.prefetch=2"),
        waits=5,
        quick=True,
    ),
    "adamw in 8 bits": GpuJob(2, (EIGHT_BITS,), quick=True),
    "full tuning with adamw in 8 bits": GpuJob(2, (FULL, EIGHT_BITS, *EVERYTHING)),
    "adamw in 8 bits, offloaded": GpuJob(2, (EIGHT_BITS, OPTIMIZER, *EVERYTHING), waits=8),
    "the best by its answers": GpuJob(
        2, ("data.eval=4", "train.best_by=chrf", "data.too_long=drop"), rows="short answers"
    ),
    "qlora": GpuJob(2, (NF4,)),
    "full tuning": GpuJob(2, (FULL, *EVERYTHING)),
    "full tuning with every offload": GpuJob(2, (FULL, ACTIVATIONS, WEIGHTS, OPTIMIZER), waits=7),
    "activations offloaded": GpuJob(2, (ACTIVATIONS,)),
    "weights offloaded": GpuJob(2, (WEIGHTS, *EVERYTHING), waits=5),
    "optimizer offloaded": GpuJob(2, (OPTIMIZER,), waits=8),
    "weights offloaded, and kept for backward": GpuJob(
        2, (WEIGHTS, "zero.reuse_distance=1000000000"), waits=5
    ),
    # DeepSpeed then holds memory by `record_stream`, which no plan can know.
    # The simulated GPU takes the worst case.
    "with overlap_comm": GpuJob(
        2,
        (WEIGHTS, "zero.config={zero_optimization: {overlap_comm: true}}"),
        excused=("deepspeed/",),
        tolerance=0.15,
    ),
    # A plan is rank 0's. The last rank also keeps the head's gradient, a sixth of this thin model.
    "full tuning at stage 2, optimizer offloaded": GpuJob(
        2, (FULL, "zero.stage=2", OPTIMIZER), waits=8, tolerance=0.08
    ),
    "packs on a mixture in fp16": GpuJob(
        2, (FP16, NO_SKIPPED_STEP, "data.packing=true"), waits=6 + ROUTERS, model=QWEN_MOE
    ),
    "sharded adapters": GpuJob(2, ("zero.resident_adapters=false",)),
    "stage 0": GpuJob(2, ("zero.stage=0",), waits=7),
    "stage 1": GpuJob(2, ("zero.stage=1",), waits=7),
    "stage 2": GpuJob(2, ("zero.stage=2",), waits=7),
    "packs of short rows": GpuJob(2, ("data.packing=true",), rows="short"),
    "long rows": GpuJob(2, (ACTIVATIONS, "memory.attention_tile_tokens=64"), model=GEMMA),
    "long rows, attention kept": GpuJob(
        2, (ACTIVATIONS, KEPT_ATTENTION, "memory.attention_tile_tokens=32"), model=GEMMA
    ),
    "dora": GpuJob(2, ("adapter.method=dora",)),
    "a learnt prompt": GpuJob(2, ("adapter.method=prompt",)),
    "new tokens": GpuJob(2, ("model.new_tokens=[abc]", "objective.kind=dpo"), rows="pairs"),
    "dpo from pissa": GpuJob(2, ("objective.kind=dpo", "adapter.init=pissa"), rows="pairs"),
    "distillation": GpuJob(2, (*DISTILL, *EVERYTHING), quick=True),
    "distillation by default, from nf4": GpuJob(
        2,
        (*DISTILL, DEFAULT, "objective.teacher_quantize=nf4", "objective.divergence=jsd"),
        waits=7,
    ),
    "distillation of the top k, from disk": GpuJob(
        1, (*DISTILL, "objective.top_k=8", "zero.offload_teacher=disk"), waits=7
    ),
    # Each of the 8 tokens that are drawn is a wait, on every rank.
    "grpo": GpuJob(2, GRPO, waits=20, rows="prompts"),
    "grpo with a KL term, offloaded": GpuJob(
        2,
        (*GRPO, "objective.beta=0.1", "objective.temperature=0.7", NF4, WEIGHTS),
        waits=30,
        rows="prompts",
    ),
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
    "one rank, mxfp4": GpuJob(1, (EXPERT_LORA,), waits=8 + ROUTERS, model=GPT_OSS),
    "rtx4090, dense experts": GpuJob(1, waits=8 + ROUTERS, model=QWEN_MOE, card="rtx4090"),
    "h100, experts in nf4": GpuJob(
        1, (NF4, EXPERT_LORA), waits=8 + ROUTERS, model=QWEN_MOE, card="h100"
    ),
    "one rank, experts tuned in full": GpuJob(1, (FULL,), waits=5 + ROUTERS, model=QWEN_MOE),
    "t4, qlora": GpuJob(1, (NF4, NO_SKIPPED_STEP), waits=7, card="t4"),
    "b200, dense experts": GpuJob(1, (EXPERT_LORA,), waits=8, model=QWEN_MOE, card="b200"),
    "b200, experts tuned in full": GpuJob(1, (FULL,), waits=5, model=QWEN_MOE, card="b200"),
}


def _tokens(draw, length):
    return {"input_ids": [draw.randrange(3, 250) for _ in range(length)]}


def _text(draw, length):
    return "".join(draw.choices("abcdefgh ", k=length - 1)) + "."


def _pair(draw, length):
    return {
        "prompt": _text(draw, 20),
        "chosen": _text(draw, length - 22),
        "rejected": _text(draw, length - 22),
    }


def _answer(draw, length):
    return {"prompt": _text(draw, length - 1), "completion": _text(draw, length - 1)}


def _short_answer(draw, length):
    return {"prompt": _text(draw, length - 12), "completion": _text(draw, 9)}


def _prompt(draw, length):
    return {"prompt": _text(draw, length - 8), "number": 1}


def _caption(draw, length):
    return {"image": "picture.png", "completion": _text(draw, length - 2)}


ROW_MAKERS = {
    "tokens": _tokens,
    "short": _tokens,
    "pairs": _pair,
    "answers": _answer,
    "short answers": _short_answer,
    "prompts": _prompt,
    "captions": _caption,
}


class Inputs:
    """Writes each model and each file of rows once, when it is first asked for."""

    def __init__(self, folder):
        self.folder = folder
        self.rows_file = cache(self._write_rows)
        self._models = {}

    def model(self, recipe_name):
        """Return the folder of a thin model with the architecture of this shipped recipe's."""
        shape = thin_shape(recipe_name) | {"max_position_embeddings": 1024}
        key = json.dumps(shape, sort_keys=True)
        if key not in self._models:
            self._models[key] = write_thin_model(json.loads(key), self.folder / recipe_name)
        return self._models[key]

    def _write_rows(self, kind, count=32):
        path = self.folder / f"{kind}-{count}.jsonl"
        if kind == "images":
            seeing.write_chats(path, [1, 1, 0, 1] * (count // 4))
            return str(path)
        if kind == "captions":
            seeing.picture(0).save(self.folder / "picture.png")
        if kind == "short":
            lengths = [LENGTH] * 4 + [4] * 16 * count
        else:
            lengths = [LENGTH - 10, 90, 150, LENGTH - 30] * (count // 4)
            # A run then begins with the trial of its worst case, as its plan assumes.
            lengths[-1] = LENGTH
        draw = random.Random(0)
        return write_rows(path, [ROW_MAKERS[kind](draw, length) for length in lengths])


def write_job(name, inputs, folder):
    """Write the recipe of three steps of a few micro-batches each, and return its path."""
    job = JOBS[name]
    recipe = {
        "model": {"path": inputs.model(job.model)},
        "data": {"train": inputs.rows_file(job.rows), "max_length": LENGTH, "shuffle": False},
        "train": {"steps": 3, "global_batch": 2 * job.ranks},
        "memory": {"budget": "min"},
        "output": str(folder / name),
    }
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps(recipe))
    return str(path)
