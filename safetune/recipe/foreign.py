"""What to write instead of the well-known keys of TRL and Axolotl."""

# A file with one of these keys is another tool's.
OTHER_TOOLS_MODELS = {"base_model", "model_name_or_path"}
# Their keys, separated by spaces, and what to write here.
_REPLACEMENTS = {
    "gradient_accumulation_steps": "train.global_batch: GPUs × micro-batch × accumulation steps",
    "per_device_train_batch_size per_device_eval_batch_size micro_batch_size": "train.micro_batch",
    "batch_size train_batch_size": "train.global_batch",
    "learning_rate": "train.lr",
    "lr_scheduler lr_scheduler_type": "train.schedule",
    "num_train_epochs num_epochs": "train.epochs",
    "max_steps": "train.steps",
    "max_grad_norm": "train.clip",
    "save_steps save_strategy": "train.save_every, a number of steps",
    "saves_per_epoch": (
        "train.save_every, which counts steps: sequences / train.global_batch / saves_per_epoch"
    ),
    "save_total_limit": "train.keep_checkpoints",
    "eval_steps eval_strategy evaluation_strategy": "train.eval_every, a number of steps",
    "evals_per_epoch": (
        "train.eval_every, which counts steps: sequences / train.global_batch / evals_per_epoch"
    ),
    "early_stopping_patience": "train.patience",
    "metric_for_best_model": "train.best_by",
    "optim": "train.optimizer: adamw or adamw_8bit",
    "cosine_min_lr_ratio min_lr_rate min_lr": "train.min_lr_ratio",
    "embedding_learning_rate embedding_lr_scale": "train.embedding_lr",
    "interleave_probs mix_strategy": "a share for each source of data.train",
    "dataset_streaming pretraining_dataset": "data.streaming",
    "adam_beta1 adam_beta2": "train.betas",
    "adam_epsilon": "train.eps",
    "model_name_or_path base_model model_name": "model.path",
    "bf16 fp16 torch_dtype": "model.dtype",
    "load_in_4bit bnb_4bit_quant_type": "model.quantize: nf4",
    "bnb_4bit_use_double_quant use_bnb_nested_quant": "model.double_quant",
    "flash_attention": "model.attn_implementation",
    "tokens special_tokens": "model.new_tokens",
    "use_peft": "adapter.method",
    "lora_r lora_rank": "adapter.r",
    "lora_alpha": "adapter.alpha",
    "target_parameters lora_target_parameters": "adapter.expert_r",
    "quantize_moe_experts": "model.quantize_experts",
    "sequence_parallel_degree context_parallel_size sp_size cp_size": "zero.sequence_parallel",
    "lora_dropout": "adapter.dropout",
    "target_modules lora_target_modules lora_target_linear": "adapter.targets",
    "lora_modules_to_save": "adapter.modules_to_save",
    "lora_model_dir": "adapter.init_from",
    "dataset dataset_name datasets": "data.train",
    "val_set_size test_datasets": "data.eval",
    "dataset_text_field": "data.columns: {text: COLUMN}",
    "max_seq_length sequence_len cutoff_len": "data.max_length",
    "train_on_inputs train_on_prompt completion_only_loss assistant_only_loss": "data.supervise",
    "sample_packing": "data.packing",
    "chat_template chat_template_path": "data.template",
    "rl stage": "objective.kind",
    "rl_beta dpo_beta pref_beta orpo_alpha": "objective.beta",
    "dpo_label_smoothing label_smoothing_factor": "objective.label_smoothing",
    "rpo_alpha cpo_alpha pref_ftx loss_weights": "objective.sft_weight",
    "kto_desirable_weight kto_chosen_weight": "objective.desirable_weight",
    "kto_undesirable_weight kto_rejected_weight": "objective.undesirable_weight",
    "reward_funcs": "objective.rewards",
    "num_generations": "objective.generations",
    "num_generations_eval": "objective.eval_generations",
    "max_completion_length": "objective.max_new_tokens",
    "use_vllm vllm_server_base_url": "objective.sampler: the server's URL",
    "num_labels id2label": "objective.labels, or nothing: they are found in the data",
    "output_dir": "output",
    "report_to": "trackers",
    "hub_model_id": "push_to_hub",
    "gradient_checkpointing": "memory.checkpointing",
    "activation_offloading": "memory.offload_activations",
    "deepspeed": "zero.config",
}
# Their keys that have no counterpart, and why none is needed.
_NEEDLESS = {
    "logging_steps logging_strategy": "every step is logged",
    "resume_from_checkpoint": "the same command resumes",
    "load_best_model_at_end": "the run keeps its best evaluation in best/",
    "ref_model precompute_ref_log_probs": (
        "the reference is the model at the start, which is scored once"
    ),
}


def _advice_by_key() -> dict[str, str]:
    advice: dict[str, str] = {}
    for keys, replacement in _REPLACEMENTS.items():
        advice |= dict.fromkeys(keys.split(), f"write {replacement}")
    for keys, reason in _NEEDLESS.items():
        advice |= dict.fromkeys(keys.split(), f"remove it, since {reason}")
    return advice


INSTEAD = _advice_by_key()
