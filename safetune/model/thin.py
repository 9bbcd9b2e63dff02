"""Makes a copy of a model's config with next to no width, going by the names of its keys.

What differs between blocks, such as shared keys or dense layers before experts, depends on their
place. So the depth stays, unless the config shows that the blocks only repeat.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

from transformers import PreTrainedConfig

from safetune.modalities.tower_widths import fit_to_the_tower
from safetune.recipe.schema import Json

# The sizes of a thin copy.
VOCABULARY = 263
POSITIONS = 128
WINDOW = 6
DEPTH = 4
HEADS = 4
HEAD_WIDTH = 16
WIDTH = HEADS * HEAD_WIDTH

# The most that remains of each size that depends on no other, by a pattern for its key.
_LIMITS = {
    r"vocab(_size|_size_base|_size_per_layer_input)?$": VOCABULARY,
    r"^(max_position_embeddings|n_positions|n_ctx|max_seq_len)$": POSITIONS,
    r"^(sliding_window(_size)?|window_size|floor_scale)$": WINDOW,
    r"^(attention_window|attention_(chunk|window)_size)$": WINDOW,
    r"^(mamba_)?chunk_size$": 8,
    r"intermediate_size|ffn_(hidden_size|dim)": 48,
    r"^(hidden_dim|d_inner|n_inner|dff|d_ff|dim_ff|feed_forward_size)$": 48,
    r"(_rank|_lowrank|d_state|state_size|_per_layer_input|router_hidden_size)$": 16,
    r"^(num_(local_)?experts|n_routed_experts|moe_num_experts)$": 4,
    r"^(zero_expert_num|split_ngram_parts)$": 4,
    r"^(num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts|n_group|num_expert_group)$": 2,
    r"^index(er)?_n(um)?_heads$": 2,
    r"^topk_group$": 1,
}
_WIDTH_KEY = re.compile(
    r"^(hidden_size|dim|n_embd|n_embed|d_model|emb_dim|embed_dim|embedding_(dim|size)"
    r"|word_embed_proj_dim|lru_width|(in|out)put_embedding_size|ple_embed_dim"
    r"|(out|text|pooler)_hidden_size|d_output|projection_dim|mm_embed_dim|output_proj_dims"
    r"|projector_(in|out)put_dim)$"
)
_HEAD_WIDTH_KEY = re.compile(r"(head_?dim|d_head|dim_head|head_size|kv_channels|^d_kv)$")
_HEAD_COUNT_KEY = re.compile(r"(^|_)(heads|n_head|heads_per_layer)$")
_SHARED_HEADS_KEY = re.compile(
    r"key_value_heads|kv_(n_)?heads|num_query_groups|num_key_heads|(^|_)[no]_groups$"
)
_BLOCK_PLACE_KEY = re.compile(r"layer|block|first|freq|interval|period|every|sparse_step")
_INTERVAL_KEY = re.compile(r"freq|interval|period|every|_step")
_TOKEN_KEY = re.compile(r"(token_(id|index)|_token_ids|pad(ding)?_(idx|index))$")
_NOISE_KEY = re.compile(r"dropout|pdrop|jitter|layerdrop|drop_path")


def thin_config(
    config: PreTrainedConfig, narrow: bool = True, shallow: bool = False, keep: Collection[str] = ()
) -> PreTrainedConfig:
    """Return an unquantized copy of `config` with a small vocabulary, small MLPs and no dropout.

    `narrow` also cuts its widths and heads, and `shallow` its depth. The sub-configs whose keys
    are in `keep` stay whole.
    """
    values = config.to_dict()
    values.pop("quantization_config", None)
    renumbered = _replace_token_ids(values, small_ids(config))
    to_thin = {key: value for key, value in renumbered.items() if key not in keep}
    thin = _thin_section(to_thin, narrow=narrow, inherited={})
    fit_to_the_tower(values, thin)
    if shallow:
        _cut_repeated_blocks(thin)
        for key in config.sub_configs:
            _cut_repeated_blocks(thin.get(key) or {})
    return type(config).from_dict(values | thin)


def small_ids(config: PreTrainedConfig) -> dict[int, int]:
    """Return, for each token id that the config names, its id in a thin copy."""
    named = sorted(set(_token_ids(config.to_dict())))
    unused_ids = (token for token in range(VOCABULARY - 1, 0, -1) if token not in named)
    ids = {}
    for token in named:
        if token < VOCABULARY:
            ids[token] = token
        else:
            ids[token] = next(unused_ids, 1)
    return ids


def _is_token_id(key: str, value: object) -> bool:
    return type(value) is int and _TOKEN_KEY.search(key) is not None


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _token_ids(value: Any, key: str = "") -> Iterator[int]:
    """Yield the token ids at any depth of a config's values."""
    if isinstance(value, dict):
        for inner_key, item in value.items():
            yield from _token_ids(item, str(inner_key))
    elif isinstance(value, list):
        for item in value:
            yield from _token_ids(item, key)
    elif _is_token_id(key, value):
        yield value


def _replace_token_ids(value: Any, ids: dict[int, int], key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _replace_token_ids(item, ids, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_replace_token_ids(item, ids, key) for item in value]
    if _is_token_id(key, value):
        return ids[value]
    return value


def _cut_repeated_blocks(section: Json) -> None:
    """Lower the depth in place, if the blocks only repeat. Their pattern is kept at least twice."""
    depth_keys = [key for key in ("num_hidden_layers", "n_layer") if _is_count(section.get(key))]
    if not depth_keys:
        return
    depth_key = depth_keys[0]
    depth = section[depth_key]
    for key, value in section.items():
        if key in (depth_key, "layer_types", "max_window_layers"):
            continue
        if _may_single_out_blocks(key, value, depth):
            return
    layer_types = section.get("layer_types") or [None] * depth
    period = next(
        shift
        for shift in range(1, depth + 1)
        if layer_types[shift:] == layer_types[: depth - shift]
    )
    new_depth = min(depth, max(DEPTH, 2 * period))
    section[depth_key] = new_depth
    if section.get("layer_types"):
        section["layer_types"] = layer_types[:new_depth]


def _may_single_out_blocks(key: str, value: object, depth: int) -> bool:
    """Return whether a setting may make some blocks differ from others by their place."""
    if _INTERVAL_KEY.search(key) and value == 1:
        return False  # it applies to every block
    if type(value) is list and len(value) == depth:
        return True
    if not value or type(value) not in (int, str, list, dict):
        return False
    return _BLOCK_PLACE_KEY.search(key) is not None


def _thin_section(section: Json, *, narrow: bool, inherited: Json) -> Json:
    """Return a thin copy of a config's values, or of one block's own, which inherit others."""
    for key, value in section.items():
        if _WIDTH_KEY.search(key) and _is_count(value) and value <= WIDTH:
            narrow = False  # it is narrow already
    original = inherited | section
    thin = {key: _thin_value(key, value, narrow, original) for key, value in section.items()}
    if narrow:
        _fit_derived_sizes(thin)
        _fit_rotary_sizes(thin)
    return thin


def _thin_value(key: str, value: Any, narrow: bool, original: Json) -> Any:
    """Return a thin copy of one value. `original` is the section that it stands in."""
    if key == "per_layer_config" and value:
        return {
            layer: _thin_section(settings, narrow=narrow, inherited=original)
            for layer, settings in value.items()
        }
    if isinstance(value, dict):
        if any(type(inner_key) is not str for inner_key in value):
            return value
        is_sub_config = "model_type" in value
        return _thin_section(value, narrow=narrow or is_sub_config, inherited={})
    if isinstance(value, list):
        return [_thin_value(key, item, narrow, original) for item in value]
    if type(value) is float and _NOISE_KEY.search(key):
        return 0.0
    if not _is_count(value) or _TOKEN_KEY.search(key):
        return value
    if key == "window_size" and "patch_size" in original:
        return value  # a tower's window depends on its patches
    for pattern, limit in _LIMITS.items():
        if re.search(pattern, key):
            return min(value, limit)
    if narrow:
        return _narrow_value(key, value, original)
    return value


def _narrow_value(key: str, value: int, original: Json) -> int:
    """Return a thin copy's value for a config key. One that is no width or head count stays."""
    if _WIDTH_KEY.search(key):
        return WIDTH
    if _HEAD_WIDTH_KEY.search(key):
        return HEAD_WIDTH
    if _SHARED_HEADS_KEY.search(key):  # one for all heads, one for each, or in between
        if value == 1:
            return 1
        if value == original.get("num_attention_heads"):
            return HEADS
        return HEADS // 2
    if _HEAD_COUNT_KEY.search(key):
        return HEADS
    if key == "rotary_dim":
        return HEAD_WIDTH // 2
    return value


def _fit_derived_sizes(thin: Json) -> None:
    """Set, in place, the sizes that families compute from others and then check."""
    mamba_width = WIDTH * (thin.get("mamba_expand") or thin.get("expand") or 2)
    mamba_heads = int(mamba_width) // HEAD_WIDTH
    derived = {
        "qk_head_dim": 2 * HEAD_WIDTH,
        "mamba_d_ssm": mamba_width,
        "mamba_n_heads": mamba_heads,
        "mamba_num_heads": mamba_heads,
        "n_mamba_heads": mamba_heads,
    }
    if thin.get("attention_hidden_size") and "mamba_expand" in thin:
        # Such a model's attention reads the embedding too.
        derived["attention_hidden_size"] = 2 * WIDTH
        derived["attention_head_dim"] = 2 * HEAD_WIDTH
    if "expand" in thin:
        derived["num_heads"] = mamba_heads
    for key, value in derived.items():
        if thin.get(key):
            thin[key] = value


def _fit_rotary_sizes(thin: Json) -> None:
    """Fit the rotary embedding's settings to the narrow heads, in place."""
    shared = thin.get("rope_parameters") or {}
    by_layer_type = [value for value in shared.values() if isinstance(value, dict)]
    for rope in shared, *by_layer_type:
        rotated_share = rope.get("partial_rotary_factor") or thin.get("partial_rotary_factor") or 1
        rotated_pairs = max(int(HEAD_WIDTH * rotated_share) // 2, 1)
        if rotated_share != 1 and thin.get("qk_rope_head_dim"):
            # The rotated part has a width of its own, and is that share of the head.
            thin["head_dim"] = int(HEAD_WIDTH / rotated_share)
        elif rotated_share != 1:
            for section in rope, thin:
                if "partial_rotary_factor" in section:
                    section["partial_rotary_factor"] = 2 * rotated_pairs / HEAD_WIDTH

        if rope.get("mrope_section"):  # the pairs are dealt out evenly, the larger shares first
            count = len(rope["mrope_section"])
            rope["mrope_section"] = [
                (rotated_pairs + index) // count for index in reversed(range(count))
            ]
        for key in "short_factor", "long_factor":
            if key in rope:
                rope[key] = rope[key][:rotated_pairs]
