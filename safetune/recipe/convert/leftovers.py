"""The keys that no converter took. Any that is not known to be harmless is refused."""

from dataclasses import dataclass

from safetune.recipe.convert.source_file import SourceFile, is_off


@dataclass(frozen=True)
class NeedlessKeys:
    """Keys that change how a run is computed, stored or reported, and not what it learns."""

    # Why they are not needed here, for the comment at the top of the recipe.
    reason: str
    # A regular expression that matches their whole names.
    pattern: str


NEEDLESS = (
    NeedlessKeys(
        reason="safetune shards the model itself",
        pattern=(
            "fsdp.*|ddp.*|device|device_map|local_rank|world_size|expert_(model_)?parallel_.*"
            "|ray_.*|use_ray|accelerate_config|accelerator_config|low_cpu_mem_usage"
            "|experimental_skip_move_to_device|overlap_.*|use_distributed_optimizer"
            "|sequence_parallel|moe_token_dispatcher_type|qlora_sharded_model_loading"
            "|heads_k_stride|ring_attn_func|max_memory|gpu_memory_limit|lora_on_cpu"
            "|layer_offloading|offload_folder|bnb_4bit_quant_storage|quantization_device_map"
            "|use_kt|kt_(config|cpu_activation)|ignore_bias_buffers"
        ),
    ),
    NeedlessKeys(
        reason="safetune chooses and proves its own kernels",
        pattern=(
            "liger_.*|(dpo_)?use_liger.*|enable_liger.*|lora_.*_kernel|use_.*kernels?|fused_.*"
            "|.*_fusion|moe_grouped_gemm|(cut|chunked)_cross_entropy.*"
            "|(flash|flex|xformers|sdp|eager)_att.*|flash_optimum|use_flash_attention_2"
            "|attn_implementation|.*_attn_impl|sdpa_varlen|torch_compile.*|deepcompile|tf32"
            "|use_unsloth.*|tiled_mlp.*|experts_implementation|use_s(catter|onic)moe"
            "|use_(kv_)?cache|upcast_.*|embeddings_skip_upcast|dsv4_fp4_grouped_mode"
            "|peft_autocast_adapter_dtype|gc_(collect_)?steps|torch_empty_cache_steps"
            "|mixed_precision|full_determinism|(bf|fp)16_full_eval|eval_accumulation_steps"
        ),
    ),
    NeedlessKeys(
        reason="blocks are checkpointed unless memory.checkpointing is false",
        pattern=(
            "(disable_)?gradient_checkpointing.*|selective_checkpointing|use_reentrant_gc"
            "|recompute_granularity"
        ),
    ),
    NeedlessKeys(
        reason="rows are prepared once, cached, shuffled, and batched by length",
        pattern=(
            "dataset_(prepared_path|num_proc|processes|keep_in_memory)|preprocessing_.*"
            "|overwrite_cache|cache_dir"
            "|dataloader_(num_workers|pin_memory|prefetch_factor|persistent_workers)"
            "|skip_prepare_dataset|remove_unused_columns|pad_to_.*|eval_(sample_)?packing"
            "|(dpo_)?padding_free|batch_flattening|(per_device_)?eval_batch_size|group_by_length"
            "|shuffle_(merged_datasets|dataset|before_merging_datasets)|sample_packing_.*"
            "|streaming_multipack_buffer_size|buffer_size|data_seed"
            "|pretrain_multipack_.*|push_dataset_to_hub|total_num_tokens|pad_token"
        ),
    ),
    NeedlessKeys(
        reason="the loss is a mean over the global batch",
        pattern="average_tokens_across_devices",
    ),
    NeedlessKeys(
        reason="the reference is scored once",
        pattern="precompute_ref_.*",
    ),
    NeedlessKeys(
        reason="the classes and sizes follow from the model's files",
        pattern=(
            "(model|tokenizer|processor)_type|tokenizer_(use_fast|legacy|use_mistral_common)"
            "|use_fast_tokenizer|lora_fan_in_fan_out|is_.+_derived_model|lora_task_type"
            "|base_model_ignore_patterns|cls_model_config|resize_token_embeddings_to_32x"
            "|model_quantization_config.*"
        ),
    ),
    NeedlessKeys(
        reason="every step is logged, and each run writes a report",
        pattern=(
            "logging_.*|log_.*|plot_loss|debug|strict|run_name|disable_tqdm|include_.*|profiler_.*"
            "|print_param_status"
        ),
    ),
    NeedlessKeys(
        reason="`safetune eval` and `samples` score and show answers",
        pattern=(
            "do_(causal_lm|bench)_eval"
            "|eval_(causal_lm_metrics|max_new_tokens|table_size|on_each_dataset|on_start)"
            "|generate_(samples|during_eval)|num_generation_samples|generation_.*|compute_accuracy"
            "|predict_with_generate"
        ),
    ),
    NeedlessKeys(
        reason="the same command resumes, and best/ keeps the best evaluation",
        pattern=(
            "overwrite_output_dir|save_(only_model|safetensors|first_step|on_each_node)|do_eval"
            "|do_train|auto_resume_from_checkpoints|load_best_model_at_end|greater_is_better"
        ),
    ),
    NeedlessKeys(
        reason=(
            "the result is uploaded once, if push_to_hub names a repository, with the token "
            "that you are logged in with"
        ),
        pattern="hf_use_auth_token|hf_hub_token|hub_.*|push_to_hub",
    ),
    NeedlessKeys(
        reason=(
            "the trackers are tensorboard, wandb and mlflow, which read their own environment "
            "variables"
        ),
        pattern=(
            "(wandb|mlflow|swanlab|trackio|comet|otel)_.*|use_(swanlab|comet|trackio|otel_metrics)"
        ),
    ),
    NeedlessKeys(
        reason="a run stops by itself only when its loss is not finite",
        pattern="loss_watchdog_.*",
    ),
    NeedlessKeys(
        reason="rows with video or audio are refused",
        pattern="(video|audio)_.*",
    ),
)
# These keys are on by default, so `false` is the value that changes the result.
ON_BY_DEFAULT = {"ignore_pad_token_for_loss", "enable_thinking"}
# The value at which each of these keys does nothing, besides null and false.
WITHOUT_EFFECT: dict[str, object] = {
    "neftune_noise_alpha": 0,
    "label_smoothing_factor": 0,
    "pref_bco_weight": 0,
    "cosine_constant_lr_ratio": 0,
    "loraplus_lr_embedding": 1e-6,
    "truncation_mode": "keep_start",
    "f_divergence_type": "reverse_kl",
    "f_alpha_divergence_coef": 0.5,
    "discopop_tau": 0.05,
    "ref_model_mixup_alpha": 0.6,
    "ref_model_sync_steps": 512,
    "peft_init_lora_weights": True,
    "image_min_pixels": 32 * 32,
    "ignore_pad_token_for_loss": True,
    "enable_thinking": True,
}


def account_for_the_rest(file: SourceFile) -> None:
    """List each key that is left in the file as not needed, or refuse it."""
    for keys in NEEDLESS:
        file.pass_over(keys.pattern, keys.reason)
    for key, value in file.given.items():
        if value is None:
            continue
        is_turned_off = is_off(value) and key not in ON_BY_DEFAULT
        if is_turned_off or value == WITHOUT_EFFECT.get(key):
            file.needless["this value has no effect"].append(key)
        else:
            file.refuse(
                key,
                "it may change what is learnt, and safetune lacks it. To go without, add "
                f"{key}=null",
            )
