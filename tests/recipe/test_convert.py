"""Other tools' files as recipes, and our files for llama.cpp and Ollama.

The files here are model-written.
"""

import json

import peft
import pytest
import torch
import yaml
from models import byte_tokenizer
from support import plain

import safetune
from safetune.cluster.gpus import Target
from safetune.recipe.convert import base_model
from safetune.recipe.data import Source
from safetune.recipe.load import load_recipe
from safetune.resolve.job import resolve
from safetune.results.gguf import write_plain_lora
from safetune.results.modelfile import modelfile

AXOLOTL = {
    "base_model": "some/model",
    "datasets": [
        {
            "path": "some/chats",
            "type": "chat_template",
            "split": "train[:5%]",
            "field_messages": "talk",
        }
    ],
    "adapter": "qlora",
    "lora_r": 12,
    "lora_alpha": "6",
    "lora_target_modules": r"model.layers.\d+.self_attn.(q|v)_proj",
    "micro_batch_size": 3,
    "gradient_accumulation_steps": 5,
    "learning_rate": "3e-5",
    "val_set_size": 0.1,
    "optimizer": "adamw_bnb_8bit",
    "logging_steps": 1,
    "made_up\ntrain: 1": False,
}
LEAST = {
    "axolotl": {"base_model": "acme/small", "adapter": "lora", "lora_target_linear": True},
    "factory": {"model_name_or_path": "acme/small", "dataset": "rows"},
    "trl": {"model_name_or_path": "acme/small", "dataset_name": "acme/rows"},
}
LEAST["axolotl"]["datasets"] = [{"path": "acme/rows", "type": "chat_template"}]
CPU = Target(None, ranks=1, capacity_mib=4096)
MIXTRAL = "acme/Mixtral-8x7B"
QWEN_MOE = "acme/Qwen3-30B-A3B"


def shares_of(*shares):
    """Return LLaMA-Factory's data sets `a` and `b` as a recipe has them."""
    return [
        Source(path=f"data/{name}.json", share=share).model_dump()
        for name, share in zip("ab", shares, strict=True)
    ]


# The tool, the keys as they are typed, and what they mean by that tool's source.
MEANINGS = [
    ("axolotl", "rl: simpo, rl_beta: 2", {"objective.sft_weight": 1, "objective.beta": 2}),
    ("axolotl", "rl: simpo, cpo_alpha: 0", {"objective.sft_weight": 0}),
    (
        "axolotl",
        "rl: dpo, dpo_loss_type: [ipo], trl: {beta: 0.3}",
        {"objective.kind": "ipo", "objective.beta": 0.3},
    ),
    (
        "axolotl",
        "rl: dpo, dpo_loss_type: [sft, sigmoid], dpo_loss_weights: [0.2, 1]",
        {"objective.sft_weight": 0.2},
    ),
    (
        "axolotl",
        "warmup_steps: 0, warmup_ratio: 0.1",
        {"train.warmup_steps": 0, "train.warmup_ratio": 0},
    ),
    ("axolotl", "warmup_ratio: 0", {"train.warmup_ratio": 0}),
    ("axolotl", "max_steps: 9000", {"train.warmup_steps": 100}),
    ("axolotl", "cosine_min_lr_ratio: 1", {"train.schedule": "constant"}),
    ("axolotl", "cosine_min_lr_ratio: 0.1", {"train.min_lr_ratio": 0.1, "zero.config": None}),
    (
        "trl",
        "learning_rate: 0.01, lr_scheduler_type: polynomial, lr_scheduler_kwargs: {lr_end: 0.002}",
        {"train.schedule": "linear", "train.min_lr_ratio": 0.2},
    ),
    (
        "factory",
        "max_steps: 90, warmup_steps: 10, lr_scheduler_type: warmup_stable_decay, "
        "lr_scheduler_kwargs: {num_stable_steps: 50, num_decay_steps: 30, decay_type: linear}",
        {"train.schedule": "wsd", "train.decay_steps": 30, "train.decay_shape": "linear"},
    ),
    ("axolotl", "optimizer: paged_adamw_8bit", {"train.optimizer": "adamw_8bit"}),
    (
        "factory",
        "dataset: 'a,b', mix_strategy: interleave_over, interleave_probs: '0.7, 0.3'",
        {"data.train": shares_of(0.7, 0.3)},
    ),
    (
        "factory",
        "dataset: 'a,b', mix_strategy: interleave_under",
        {"data.train": shares_of(0.5, 0.5)},
    ),
    (
        "factory",
        "streaming: true, max_steps: 9, buffer_size: 128",
        {"data.streaming": True, "data.shuffle_buffer": 128},
    ),
    ("trl", "dataset_streaming: true", {"data.streaming": False}),
    (
        "axolotl",
        "pretraining_dataset: acme/web, datasets: [], max_steps: 9",
        {"data.streaming": True},
    ),
    (
        "axolotl",
        "rl: dpo, val_set_size: 0.1, load_best_model_at_end: true, "
        "metric_for_best_model: eval_rewards/accuracies",
        {"train.best_by": "reward_accuracy"},
    ),
    ("trl", "optim: paged_adamw_32bit", {"train.optimizer": "adamw"}),
    (
        "axolotl",
        "lora_modules_to_save: [embed_tokens], learning_rate: 0.001, embedding_lr_scale: 0.1",
        {"train.embedding_lr": 1e-4},
    ),
    ("axolotl", "embedding_lr: 0.001", {"train.embedding_lr": None}),
    (
        "axolotl",
        "reward_model: true, datasets: [{path: a, type: bradley_terry.chat_template}]",
        {"objective.kind": "reward"},
    ),
    ("axolotl", "datasets: [{path: a, type: completion}]", {"data.too_long": "auto"}),
    (
        "axolotl",
        "datasets: [{path: a, type: {format: 'Q: {instruction} A:'}}]",
        {"data.prompt_template": "Q: {prompt} A:"},
    ),
    (
        "axolotl",
        "train_on_inputs: true, val_set_size: 50",
        {"data.supervise": "all", "data.eval": 50},
    ),
    (
        "axolotl",
        "tensor_parallel_size: 2, dp_shard_size: 4",
        {"train.global_batch": 4, "hardware.num_gpus": 8},
    ),
    ("axolotl", "processor_type: AutoProcessor", {"adapter.train_tower": True}),
    (
        "axolotl",
        "tokens: [a], special_tokens: {additional_special_tokens: [b]}",
        {"model.new_tokens": ["a", "b"]},
    ),
    (
        "axolotl",
        "model_config: {output_router_logits: true, router_aux_loss_coef: 0.02}",
        {"train.router_aux_loss_coef": 0.02},
    ),
    (
        "axolotl",
        f"base_model: {MIXTRAL}, lora_target_linear: false, lora_target_modules: [q_proj, w1, "
        f"w2, w3]",
        {"adapter.targets": ["q_proj"], "adapter.expert_r": 8},
    ),
    ("factory", "add_tokens: a, add_special_tokens: 'b, c'", {"model.new_tokens": ["a", "b", "c"]}),
    ("factory", "add_tokens: a", {"adapter.modules_to_save": ["embed_tokens", "lm_head"]}),
    ("axolotl", "chat_template_jinja: '{% mine %}'", {"data.template": "{% mine %}"}),
    (
        "axolotl",
        "chat_template: tokenizer_default, chat_template_jinja: '{% mine %}'",
        {"data.template": "auto"},
    ),
    (
        "axolotl",
        "lora_target_linear: false, lora_target_modules: all-linear",
        {"adapter.targets": "all-linear", "adapter.target_pattern": None},
    ),
    (
        "trl",
        f"model_name_or_path: {MIXTRAL}, use_peft: true, lora_target_modules: [q_proj, down_proj]",
        {"adapter.targets": ["q_proj"], "adapter.expert_r": None},
    ),
    (
        "trl",
        f"model_name_or_path: {QWEN_MOE}, use_peft: true, lora_dropout: 0, "
        "lora_target_modules: '.*(q|gate|up|down)_proj'",
        {"adapter.expert_r": 16},
    ),
    ("trl", "load_in_4bit: true, use_peft: true", {"model.quantize_experts": False}),
    ("trl", "router_aux_loss_coef: 0", {"model.config": {}}),
    ("factory", "lora_target: q_proj", {"model.config": {}}),
    ("factory", "stage: pt, packing: false", {"data.packing": False, "data.too_long": "auto"}),
    (
        "factory",
        "packing: false, neat_packing: true",
        {"data.packing": True, "data.too_long": "auto"},
    ),
    (
        "factory",
        "stage: rm, pref_beta: 0.5, lora_dropout: 0.1",
        {"objective.disable_dropout": False},
    ),
    (
        "factory",
        "moe_aux_loss_coef: 0.01, disable_shuffling: true",
        {"train.router_aux_loss_coef": 0.01, "data.shuffle": False},
    ),
    ("factory", "freeze_multi_modal_projector: false", {"adapter.train_projector": False}),
    ("trl", "beta: 0.1, max_length: null", {"data.too_long": "auto", "data.max_length": 4096}),
    (
        "trl",
        "use_peft: true, load_in_4bit: 'false', packing: 'false'",
        {"model.quantize": "none", "data.packing": False},
    ),
    (
        "trl",
        "loss_type: [sigmoid, sft], loss_weights: [1.0, 0.5]",
        {"objective.kind": "dpo", "objective.sft_weight": 0.5},
    ),
    (
        "trl",
        "beta: 0.1, disable_dropout: false, max_grad_norm: null",
        {"objective.disable_dropout": False, "train.clip": 0},
    ),
    ("trl", "desirable_weight: 2", {"objective.kind": "kto", "data.shuffle": False}),
    (
        "trl",
        "beta: 2.5, gamma_beta_ratio: 0.4",
        {"objective.simpo_gamma": 1, "objective.sft_weight": 0},
    ),
    (
        "trl",
        "assistant_only_loss: true",
        {"data.supervise": "answers", "train.router_aux_loss_coef": 0},
    ),
    ("trl", "completion_only_loss: false", {"data.supervise": "all"}),
    (
        "trl",
        f"model_name_or_path: {MIXTRAL}, use_peft: true, lora_target_modules: all-linear, "
        f"lora_dropout: 0",
        {"train.router_aux_loss_coef": 0.001, "adapter.expert_r": 16},
    ),
    (
        "trl",
        f"model_name_or_path: {MIXTRAL}, router_aux_loss_coef: 0",
        {"train.router_aux_loss_coef": 0},
    ),
    (
        "trl",
        "reward_funcs: [mine.rewards.score, accuracy_reward], reward_weights: [2, 1], "
        "num_generations: 4, per_device_train_batch_size: 8, gradient_accumulation_steps: 3, "
        "max_completion_length: 100, loss_type: dr_grpo, scale_rewards: false, epsilon_high: 0.28, "
        "use_vllm: true, log_completions: true, top_k: 0, steps_per_generation: 3",
        {
            "objective.kind": "grpo",
            "objective.rewards": ["mine/rewards.py:score", "math"],
            "objective.reward_weights": [2, 1],
            "objective.generations": 4,
            "objective.beta": 0,
            "objective.loss_type": "dr_grpo",
            "objective.scale_rewards": "none",
            "objective.epsilon_high": 0.28,
            "objective.sampler": "local",
            "objective.disable_dropout": False,
            "train.global_batch": 6,
            "train.lr": 1e-6,
            "data.max_length": 612,
            "data.columns": {"completion": "solution"},
        },
    ),
    (
        "trl",
        "reward_funcs: mine.score, use_peft: true, lora_target_modules: all-linear, beta: 0.04, "
        "use_vllm: true, vllm_mode: server, vllm_server_port: 8123, max_prompt_length: 64, "
        "vllm_importance_sampling_mode: token_truncate, loss_type: sapo, epsilon: 0.1",
        {
            "objective.sampler": "http://localhost:8123",
            "objective.sampler_correction": "token_truncate",
            "objective.beta": 0.04,
            "objective.epsilon": 0.2,
            "data.max_length": 576,
        },
    ),
    (
        "axolotl",
        "rl: grpo, sequence_len: 200, micro_batch_size: 4, gradient_accumulation_steps: 4, "
        "datasets: [{path: acme/rows}], vllm: {host: 0.0.0.0, port: 8001, dtype: auto}, "
        "trl: {reward_funcs: [rewards.right], num_generations: 4, max_completion_length: 56, "
        "use_vllm: true, vllm_server_timeout: 300, num_iterations: 2, beta: 0.001}",
        {
            "objective.rewards": ["rewards.py:right"],
            "objective.sampler": "http://localhost:8001",
            "objective.num_iterations": 2,
            "objective.beta": 0.001,
            "train.global_batch": 4,
            "data.max_length": 256,
            "data.template": "auto",
        },
    ),
]
REFUSALS = [
    ("axolotl", "neftune_noise_alpha: 5", "neftune_noise_alpha: it may change"),
    ("axolotl", "optimizer: lion_8bit", "optimizer lion_8bit"),
    ("factory", "lr_scheduler_type: warmup_stable_decay", "length of decay.*train.schedule"),
    ("axolotl", "lr_scheduler: one_cycle", "one_cycle.*train.schedule"),
    ("axolotl", "micro_batch_size: 0", "micro_batch_size has a value"),
    (
        "axolotl",
        "datasets: [{path: a, type: chat_template, roles_to_train: [user]}]",
        "datasets.roles_to_train",
    ),
    (
        "axolotl",
        "base_model: acme/Mistral-7B, chat_template: gemma",
        "chat_template gemma.*data.template",
    ),
    ("axolotl", "rl: dpo, trl: {sync_ref_model: true}", "trl.sync_ref_model"),
    ("factory", "stage: dpo, pref_loss: orpo", "covers the answer alone"),
    ("factory", "stage: dpo, adapter_name_or_path: sft", "its reference"),
    ("factory", "enable_thinking: false", "enable_thinking"),
    ("factory", "mask_history: true", "mask_history"),
    ("trl", "beta: 0.1, ld_alpha: 0", "ld_alpha"),
    ("trl", "beta: 0.1, label_smoothing: 0.1", "objective.label_smoothing"),
    (
        "factory",
        f"model_name_or_path: {QWEN_MOE}, lora_target: down_proj",
        "all their projections or on none",
    ),
    ("trl", "reward_funcs: [format]", "the reward format.*objective.rewards"),
    ("trl", "reward_funcs: [a.b], generation_kwargs: {num_beams: 2}", "generation_kwargs"),
    ("trl", "reward_funcs: [a.b], generation_batch_size: 64", "generation_batch_size"),
    ("trl", "reward_funcs: [a.b], num_generations: 16", "groups of 16.*--num_gpus"),
    ("trl", "reward_funcs: [a.b], sync_ref_model: true", "sync_ref_model"),
    (
        "axolotl",
        "rl: grpo, trl: {reward_funcs: [a.b]}, datasets: [{path: a, type: mine.transform}]",
        "mine.transform.*data.train",
    ),
    ("trl", "loss_type: hinge", "loss_type: hinge"),
    ("trl", "loss_type: dft", "loss_type: dft"),
    ("trl", "cpo_alpha: 0.5", "cpo"),
    ("trl", "packing: perhaps", "packing has a value"),
]


def converted(tmp_path, values, *overrides, num_gpus=None):
    (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(values))
    (tmp_path / "ours.yaml").write_text(
        text := safetune.convert(tmp_path / "theirs.yaml", overrides, num_gpus)
    )
    return load_recipe(tmp_path / "ours.yaml"), text


def assert_has(recipe, expected):
    assert {key: recipe.value(key) for key in expected} == expected


def test_axolotl(tmp_path):
    recipe, text = converted(tmp_path, AXOLOTL | {"output_dir": "${oc.env:HOME}"}, num_gpus=4)
    assert_has(
        recipe,
        {
            "model.quantize": "nf4",
            "adapter.r": 12,
            "adapter.alpha": 6,
            "train.global_batch": 60,
            "train.lr": 3e-5,
        },
    )
    assert_has(
        recipe,
        {
            "data.eval": 0.1,
            "data.max_length": 512,
            "data.too_long": "drop",
            "output": "${oc.env:HOME}",
        },
    )
    assert (recipe.data.train[0].split, recipe.data.train[0].columns) == (
        "train[:5%]",
        {"messages": "talk"},
    )
    assert recipe.adapter.target_pattern == AXOLOTL["lora_target_modules"]
    _, _, needless = text.partition("Not needed")
    assert recipe.train.optimizer == "adamw_8bit"
    assert "logging_steps" in needless and "made_up" in needless
    shared = converted(tmp_path, AXOLOTL | {"context_parallel_size": 2}, num_gpus=8)[0]
    assert_has(shared, {"train.global_batch": 60, "zero.sequence_parallel": 2})


def test_llama_factory_finds_its_data_sets(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/pairs.json").write_text("[]")
    info = {
        "mine": {
            "file_name": "pairs.json",
            "columns": {"prompt": "q", "chosen": "good", "rejected": "bad"},
        }
    }
    (tmp_path / "data/dataset_info.json").write_text(
        json.dumps(info | {"far": {"hf_hub_url": "a/b", "subset": "c"}})
    )
    given = {
        "model_name_or_path": "some/model",
        "stage": "dpo",
        "pref_loss": "ipo",
        "dataset": "mine, far",
        "lora_rank": 4,
    }
    recipe, _ = converted(
        tmp_path,
        given
        | {"lora_target": "q_proj,k_proj", "gradient_accumulation_steps": 2, "max_samples": 9},
    )
    assert_has(
        recipe,
        {
            "objective.kind": "ipo",
            "adapter.alpha": 8,
            "adapter.targets": ["q_proj", "k_proj"],
            "data.max_rows": 9,
        },
    )
    assert_has(
        recipe,
        {"train.global_batch": 16, "train.lr": 5e-5, "train.epochs": 3, "train.schedule": "linear"},
    )
    mine, far = recipe.data.train
    assert (mine.path, mine.columns, far.path, far.subset) == (
        str(tmp_path / "data/pairs.json"),
        info["mine"]["columns"],
        "a/b",
        "c",
    )


def test_trl(tmp_path):
    given = {
        "model_name_or_path": "some/model",
        "dataset_name": "a/b",
        "use_peft": True,
        "lora_target_modules": "all-linear",
    }
    given |= {
        "eval_strategy": "steps",
        "eval_steps": 50,
        "max_steps": 70,
        "warmup_steps": 0.1,
        "load_in_4bit": True,
    }
    recipe, _ = converted(tmp_path, given)
    assert_has(
        recipe,
        {
            "adapter.dropout": 0.05,
            "model.double_quant": False,
            "train.lr": 2e-5,
            "train.eval_every": 50,
        },
    )
    assert_has(recipe, {"train.steps": 70, "train.warmup_ratio": 0.1, "objective.kind": "sft"})
    assert recipe.data.eval[0].split == "test" and recipe.data.supervise == "chats"
    assert_has(
        converted(tmp_path, given, "objective.kind=dpo")[0],
        {"objective.kind": "dpo", "train.lr": 1e-6},
    )


def typed(tool, keys):
    return LEAST[tool] | yaml.safe_load(f"{{{keys}}}")


@pytest.mark.parametrize(
    ("tool", "keys", "meaning"), MEANINGS, ids=[keys for _, keys, _ in MEANINGS]
)
def test_keys_keep_their_meaning(tmp_path, tool, keys, meaning):
    assert_has(converted(tmp_path, typed(tool, keys))[0], meaning)


@pytest.mark.parametrize(
    ("tool", "keys", "message"), REFUSALS, ids=[keys for _, keys, _ in REFUSALS]
)
def test_what_safetune_lacks_is_refused(tmp_path, tool, keys, message):
    with pytest.raises(safetune.UserError, match=message):
        converted(tmp_path, typed(tool, keys))


def test_an_override_settles_a_refusal(tmp_path):
    given = typed("axolotl", "neftune_noise_alpha: 5, lr_scheduler: one_cycle")
    recipe, _ = converted(tmp_path, given, "neftune_noise_alpha=null", "train.schedule=linear")
    assert recipe.train.schedule == "linear"


@pytest.mark.parametrize("tool", LEAST)
def test_a_recipe_for_an_unknown_model_refuses_a_mixture_of_experts(tiny, tmp_path, tool):
    recipe, _ = converted(tmp_path, LEAST[tool])
    dense = resolve(recipe.changed({"model.path": str(tiny("llama"))}), CPU, shape_only=True)
    assert dense.recipe.model.config == {}
    with pytest.raises(safetune.UserError, match=r"is a mixture of experts.*convert` again"):
        resolve(recipe.changed({"model.path": str(tiny("mixtral"))}), CPU, shape_only=True)
    again, _ = converted(tmp_path, LEAST[tool], f"model.path={tiny('mixtral')}")
    assert again.model.config == {}


def test_the_families_whose_experts_peft_adapts_are_pefts():
    from peft.utils.transformers_weight_conversion import _MODEL_TO_CONVERSION_PATTERN as layouts

    for ours, layout in (base_model.MIXTRAL_LIKE, "mixtral"), (base_model.QWEN_LIKE, "qwen2_moe"):
        # PEFT's table also has the names of some classes, which are no config's model_type.
        assert {name for name in layouts if layouts[name] == layout and name.islower()} <= ours
        assert all(layouts.get(name, layout) == layout for name in ours)


def test_a_file_for_cpo_is_not_read_as_one_for_dpo(tmp_path):
    (tmp_path / "cpo.yaml").write_text(yaml.safe_dump(typed("trl", "loss_type: sigmoid")))
    with pytest.raises(safetune.UserError, match="the trainer for cpo"):
        safetune.convert(tmp_path / "cpo.yaml")


def test_the_handbooks_mixtures(tmp_path):
    model = {"model_name_or_path": "acme/small", "beta": 0.1, "do_eval": True}
    mixer = {
        "dataset_mixer": {"a/b": 1.0, "a/c": 0.25},
        "dataset_splits": ["train_prefs", "test_prefs"],
    }
    data = converted(tmp_path, model | mixer)[0].data
    assert [(each.path, each.split) for each in data.train] == [
        ("a/b", "train_prefs"),
        ("a/c", "train_prefs[:25%]"),
    ]
    assert [(each.path, each.split) for each in data.eval] == [
        ("a/b", "test_prefs"),
        ("a/c", "test_prefs"),
    ]
    mixture = {
        "datasets": [{"id": "a/b", "config": "c", "weight": 0.5}],
        "test_split_size": 1000,
        "seed": 0,
    }
    data = converted(tmp_path, model | {"dataset_mixture": mixture})[0].data
    assert (data.train[0].subset, data.train[0].weight, data.eval) == ("c", 0.5, 1000)


def test_a_models_config_wins_over_its_name(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "mixtral", "router_aux_loss_coef": 0.02})
    )
    given = LEAST["axolotl"] | {
        "base_model": str(tmp_path),
        "model_config": {"output_router_logits": True},
    }
    assert converted(tmp_path, given)[0].train.router_aux_loss_coef == 0.02
    given = LEAST["trl"] | {"model_name_or_path": str(tmp_path)}
    assert converted(tmp_path, given)[0].train.router_aux_loss_coef == 0.001


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chatml", "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
        (
            "llama3",
            "<s><|start_header_id|>user<|end_header_id|>\n\n"
            "Hi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ],
)
def test_a_format_that_is_not_the_models_own_is_written_out(tmp_path, name, text):
    template = converted(tmp_path, LEAST["axolotl"] | {"chat_template": name})[0].data.template
    chat = [{"role": "user", "content": "Hi"}]
    options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    assert byte_tokenizer().apply_chat_template(chat, **options) == text


def test_all_that_cannot_be_converted_is_said_at_once(tmp_path):
    with pytest.raises(safetune.UserError, match=r"(?s)rl: ebft.*the type mine\.transform") as said:
        converted(
            tmp_path,
            AXOLOTL
            | {"rl": "ebft", "gptq": True, "datasets": [{"path": "a", "type": "mine.transform"}]},
        )
    assert "gptq" not in str(said.value)  # such a base is trained as it is
    with pytest.raises(
        safetune.UserError, match="micro_batch_size has a value that Axolotl would not take"
    ):
        converted(tmp_path, AXOLOTL | {"micro_batch_size": "many"})


def test_a_recipes_mistakes_are_all_reported_at_once(tmp_path):
    with pytest.raises(
        safetune.UserError, match=r"(?s)4 mistakes.*train\.rl.*data\.evl.*model\.dtype.*adapter\.r "
    ):
        load_recipe("quickstart", ["train.rl=1", "adapter.r=0", "data.evl=1", "model.dtype=half"])
    (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(AXOLOTL))
    with pytest.raises(safetune.UserError, match=r"(?s)learning_rate.*lora_r\..*safetune convert"):
        load_recipe(tmp_path / "theirs.yaml")


def test_a_pattern_and_a_number_of_rows_choose_as_they_say(tiny, rows_file, tmp_path):
    recipe = {"output": tmp_path / "run", "model.path": tiny("llama"), "memory.preflight": False}
    recipe |= {
        "data": {"train": rows_file, "max_rows": 3},
        "adapter.target_pattern": r".*\.1\.self_attn\.(q|v)_proj",
    }
    run = safetune.train(recipe)
    model = plain.adapted(
        plain.base_model(tiny("llama")), target_modules=recipe["adapter.target_pattern"]
    )
    assert plain.adapter_in(run / "adapter").keys() == plain.adapter_of(model).keys()
    assert json.loads((run / "identity.json").read_text())["rows"] == {"train": 3}


def test_an_adapter_for_llama_cpp_needs_only_alpha_over_each_rank(tiny, tmp_path):
    patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 3}}
    model = plain.adapted(
        plain.base_model(tiny("llama")), init_lora_weights=False, use_rslora=True, **patterns
    )
    model.save_pretrained(tmp_path / "theirs")
    write_plain_lora(tmp_path / "theirs", tmp_path / "plain")
    found = plain.adapter_in(tmp_path / "plain")
    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            a, b = (found[f"{name}.lora_{side}.weight"] for side in "AB")
            assert torch.allclose(32 / len(a) * b @ a, layer.get_delta_weight("default"), atol=1e-5)
    plain.adapted(plain.base_model(tiny("llama")), use_dora=True).save_pretrained(tmp_path / "dora")
    with pytest.raises(safetune.UserError, match="Leave --adapter out"):
        write_plain_lora(tmp_path / "dora", tmp_path / "other")


def test_a_modelfile_keeps_a_users_text_as_text():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}[assistant]"
    )
    text = modelfile(tokenizer, 'Q """ {{{{ .System }}}}\n{prompt}', [2], True)
    first, adapter, template, _, stop = text.splitlines()
    assert (first, adapter, stop) == (
        "FROM ./model.gguf",
        "ADAPTER ./adapter.gguf",
        'PARAMETER stop "</s>"',
    )
    assert (
        template.count('"""') == 2 and r'{{ "Q \"\"\" {{ .System }}\n" }}{{ .Content }}' in template
    )
    assert (
        '{{ if .System }}{{ "[system]" }}{{ .System }}{{ "</s>[user]" }}{{ else }}{{ "[user]" }}'
        in template
    )
