"""The peer: TRL's SFTTrainer or DPOTrainer with PEFT on DeepSpeed ZeRO-3, on one rank of a job.

compare.py starts it with a `target`, on blank weights. speed.py starts it without, on the recipe's
model and rows.

As documented, it has DeepSpeed's default live and reuse limits and non-reentrant checkpointing.
Tuned, both limits are 0 and checkpointing is reentrant.
"""

import json
import math
import os
import sys
import tempfile
import time
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path

from safetune.cluster.environment import configure, quieten

request = json.loads(Path(sys.argv[1]).read_text())
configure(cpu=request["cpu"])
quieten()

import datasets  # noqa: E402
import deepspeed  # noqa: E402
import peft  # noqa: E402
import torch  # noqa: E402
import transformers as hf  # noqa: E402
import trl  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

from safetune.cluster.device import DTYPES, current_device, set_up  # noqa: E402
from safetune.cluster.gpus import Target  # noqa: E402
from safetune.cluster.launch import leave_outcome  # noqa: E402
from safetune.cluster.ranks import join  # noqa: E402
from safetune.disk import safetensors_header  # noqa: E402
from safetune.memory.meter import Meter  # noqa: E402
from safetune.model.adapters.targets import expert_targets  # noqa: E402
from safetune.recipe.schema import Recipe  # noqa: E402
from safetune.sizing.fake.cluster import fake_cluster  # noqa: E402
from safetune.sizing.fake.counts import Counts  # noqa: E402
from safetune.sizing.rehearsal import traffic_record  # noqa: E402


def write_blank_checkpoint(recipe: Recipe, folder: Path) -> None:
    """Zeros in sparse files of a block each, which take no disk."""
    config = hf.AutoConfig.for_model(
        **{key: value for key, value in recipe.model.shape.items() if key != "of"}
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = hf.AutoModelForCausalLM.from_config(config).state_dict()
    files = {name: f"model-{index // 100}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        layout = {
            name: (tensors[name].shape, torch.bfloat16) for name in files if files[name] == file
        }
        with (folder / file).open("wb") as output:
            output.write(safetensors_header(layout))
            output.truncate(
                output.tell() + 2 * sum(math.prod(shape) for shape, _ in layout.values())
            )
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )


def train(
    recipe: Recipe,
    tuned: bool,
    model_path: str,
    rows: datasets.Dataset,
    meter: Meter,
    counts: Counts | None,
) -> dict:
    limit, dtype = 0 if tuned else 10**9, DTYPES[recipe.model.dtype]
    zero = {"stage": 3, "stage3_max_live_parameters": limit, "stage3_max_reuse_distance": limit}
    zero |= dict.fromkeys(
        ["reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"],
        "auto",
    )
    batches = [
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    ]
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    is_dpo = recipe.objective.kind == "dpo"
    arguments = (trl.DPOConfig if is_dpo else trl.SFTConfig)(
        output_dir=recipe.output,
        deepspeed={"zero_optimization": zero, "bf16": {"enabled": "auto"}}
        | dict.fromkeys(batches, "auto"),
        bf16=dtype == torch.bfloat16,
        use_cpu=request["cpu"],
        per_device_train_batch_size=1
        if recipe.train.micro_batch == "auto"
        else recipe.train.micro_batch,
        max_steps=recipe.train.steps or -1,
        num_train_epochs=recipe.train.epochs,
        learning_rate=recipe.train.lr,
        lr_scheduler_type=recipe.train.schedule,
        max_length=recipe.data.max_length,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": tuned},
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **({} if is_dpo else {"packing": recipe.data.packing}),
    )
    options = {}
    if recipe.model.quantize != "none":
        options["quantization_config"] = hf.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=recipe.model.quantize,
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_quant_storage=dtype,
        )
    model = hf.AutoModelForCausalLM.from_pretrained(model_path, dtype=dtype, **options)
    sent, starts = [], []

    class Phases(hf.TrainerCallback):
        def on_step_begin(self, *_, **__):
            meter.enter("steps")
            sent.append(counts and counts.copy())
            starts.append(time.monotonic())

        def on_train_end(self, *_, **__):
            starts.append(time.monotonic())

    targets = {"target_modules": "all-linear"}
    if recipe.adapter.expert_r:
        targets = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]} | expert_targets(
            recipe.adapter, model
        )
    words = Tokenizer(models.WordLevel({"end": 0, "a": 5}, "end"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = (trl.DPOTrainer if is_dpo else trl.SFTTrainer)(
        model,
        args=arguments,
        train_dataset=rows,
        processing_class=hf.PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="end", pad_token="end"
        ),
        peft_config=peft.LoraConfig(
            r=recipe.adapter.r, lora_alpha=32, task_type="CAUSAL_LM", **targets
        ),
        callbacks=[Phases()],
    )
    trainer.train()
    result = meter.summary() | {"seconds": [end - start for start, end in pairwise(starts)]}
    if request.get("save"):
        with deepspeed.zero.GatheredParameters(
            [p for p in trainer.model.parameters() if p.requires_grad]
        ):
            trainer.model.save_pretrained(
                f"{recipe.output}/adapter", is_main_process=os.environ["RANK"] == "0"
            )
    return result | {"traffic": traffic_record(sent[-1] - sent[-2]) if counts else {}}


def on_blanks(recipe: Recipe, target: Target, meter: Meter) -> dict:
    rows = datasets.Dataset.from_dict({"input_ids": [[5] * recipe.data.max_length] * 64})
    if recipe.objective.kind == "dpo":
        answer = " a" * recipe.data.max_length
        rows = datasets.Dataset.from_list(
            [{"prompt": "a", "chosen": answer, "rejected": answer}] * 64
        )
    with tempfile.TemporaryDirectory() as scratch:
        write_blank_checkpoint(recipe, Path(scratch))
        if request["cpu"]:
            os.environ.update(
                WORLD_SIZE=str(target.ranks),
                LOCAL_WORLD_SIZE=str(target.ranks),
                HF_DEACTIVATE_ASYNC_LOAD="1",
            )
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # read, and never used
        else:
            join(1800)
            deepspeed.init_distributed()
        with fake_cluster(target) if request["cpu"] else nullcontext() as cluster:
            recipe = recipe.changed({"output": f"{scratch}/out"})
            return train(
                recipe, request["tuned"], scratch, rows, meter, cluster.counts if cluster else None
            )


def on_real_rows(recipe: Recipe, meter: Meter) -> dict:
    os.environ.update(
        LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )
    join(1800)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # so both sides talk over gloo
    deepspeed.init_distributed(torch.distributed.get_backend())
    rows = [json.loads(line) for line in Path(recipe.data.train).read_text().splitlines()]
    result = train(
        recipe, request["tuned"], recipe.model.path, datasets.Dataset.from_list(rows), meter, None
    )
    torch.distributed.barrier()
    return result


def main() -> None:
    recipe, device = Recipe.model_validate(request["recipe"]), current_device()
    set_up(device)
    meter = Meter(device)
    result = (
        on_blanks(recipe, Target(**request["target"]), meter)
        if "target" in request
        else on_real_rows(recipe, meter)
    )
    if os.environ["RANK"] == "0":
        leave_outcome({"result": result})
    os._exit(0)


main()
