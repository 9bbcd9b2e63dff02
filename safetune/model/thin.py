"""A copy of a model's config with next to no width, made by the names of its keys.

What differs between blocks (shared keys, dense layers before experts) goes by their place. So the depth stays, unless
the config shows that they only repeat.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

from transformers import PreTrainedConfig

from safetune.modalities.tower_widths import fit_to_the_tower
from safetune.recipe.schema import Json

VOCABULARY, POSITIONS, WINDOW, DEPTH = 263, 128, 6, 4
HEADS, HEAD_WIDTH = 4, 16
WIDTH = HEADS * HEAD_WIDTH

# Sizes that depend on no other. Each is lowered to its value at most.
_FREE = {
    r"vocab(_size|_size_base|_size_per_layer_input)?$": VOCABULARY,
    r"^(max_position_embeddings|n_positions|n_ctx|max_seq_len)$": POSITIONS,
    r"^(sliding_window(_size)?|window_size|attention_window|attention_(chunk|window)_size|floor_scale)$": WINDOW,
    r"^(mamba_)?chunk_size$": 8,
    r"intermediate_size|ffn_(hidden_size|dim)|^(hidden_dim|d_inner|n_inner|dff|d_ff|dim_ff|feed_forward_size)$": 48,
    r"(_rank|_lowrank|d_state|state_size|_per_layer_input|router_hidden_size)$": 16,
    r"^(num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num|split_ngram_parts)$": 4,
    r"^(num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts|n_group|num_expert_group)$": 2,
    r"^index(er)?_n(um)?_heads$": 2,
    r"^topk_group$": 1,
}
_WIDTHS = (
    r"^(hidden_size|dim|n_embd|n_embed|d_model|emb_dim|embed_dim|embedding_(dim|size)|word_embed_proj_dim"
    r"|lru_width|(in|out)put_embedding_size|ple_embed_dim|(out|text|pooler)_hidden_size|d_output|projection_dim"
    r"|mm_embed_dim|output_proj_dims|projector_(in|out)put_dim)$"
)
_HEAD_WIDTHS = r"(head_?dim|d_head|dim_head|head_size|kv_channels|^d_kv)$"
_HEAD_COUNTS = r"(^|_)(heads|n_head|heads_per_layer)$"
_SHARED_HEADS = r"key_value_heads|kv_(n_)?heads|num_query_groups|num_key_heads|(^|_)[no]_groups$"
_PLACES = r"layer|block|first|freq|interval|period|every|sparse_step"
_INTERVALS = r"freq|interval|period|every|_step"
_TOKENS = r"(token_(id|index)|_token_ids|pad(ding)?_(idx|index))$"
_NOISE = r"dropout|pdrop|jitter|layerdrop|drop_path"


def thin_config(
    config: PreTrainedConfig, narrow: bool = True, shallow: bool = False, keep: Collection[str] = ()
) -> PreTrainedConfig:
    """Without `narrow`, widths and heads stay, and without `shallow` the depth. Sub-configs in `keep` stay whole."""
    values = config.to_dict()
    values.pop("quantization_config", None)
    small = _with_ids(values, small_ids(config))
    thin = _thin({key: value for key, value in small.items() if key not in keep}, narrow, {})
    fit_to_the_tower(values, thin)
    for part in [thin, *(thin.get(key) or {} for key in config.sub_configs)] if shallow else ():
        _cut_repeats(part)
    return type(config).from_dict(values | thin)


def small_ids(config: PreTrainedConfig) -> dict[int, int]:
    """For each token that the config names, its id in a thin copy."""
    named = sorted(set(_named_ids(config.to_dict())))
    free = (token for token in range(VOCABULARY - 1, 0, -1) if token not in named)
    return {token: token if token < VOCABULARY else next(free, 1) for token in named}


def _named_ids(value: object, key: str = "") -> Iterator[int]:
    if isinstance(value, dict | list):
        for name, item in (
            value.items() if isinstance(value, dict) else ((key, item) for item in value)
        ):
            yield from _named_ids(item, str(name))
    elif type(value) is int and re.search(_TOKENS, key):
        yield value


def _with_ids(value: Any, ids: dict[int, int], key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _with_ids(item, ids, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_ids(item, ids, key) for item in value]
    return ids[value] if type(value) is int and re.search(_TOKENS, key) else value


def _cut_repeats(values: Json) -> None:
    key = next(
        (key for key in ("num_hidden_layers", "n_layer") if _is_count(values.get(key))), None
    )
    if key is None:
        return
    depth, kinds = values[key], values.get("layer_types") or [None] * values[key]
    others = {
        name: v
        for name, v in values.items()
        if name not in (key, "layer_types", "max_window_layers")
    }
    others = {name: v for name, v in others.items() if not (re.search(_INTERVALS, name) and v == 1)}
    by_place = any(
        re.search(_PLACES, name) and v and type(v) in (int, str, list, dict)
        for name, v in others.items()
    )
    if by_place or any(type(v) is list and len(v) == depth for v in others.values()):
        return
    period = next(n for n in range(1, depth + 1) if kinds[n:] == kinds[: depth - n])
    values[key] = min(depth, max(DEPTH, 2 * period))
    if values.get("layer_types"):
        values["layer_types"] = kinds[: values[key]]


def _thin(values: Json, narrow: bool, outer: Json) -> Json:
    """`outer` holds the values that one block's own settings inherit."""
    old = outer | values
    narrow = narrow and not any(
        re.search(_WIDTHS, key) and _is_count(v) and v <= WIDTH for key, v in values.items()
    )
    new = {key: _thin_value(key, value, narrow, old) for key, value in values.items()}
    if narrow:
        _fit_derived_sizes(new)
    return new


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _thin_value(key: str, value: Any, narrow: bool, old: Json) -> Any:
    if key == "per_layer_config" and value:
        return {layer: _thin(own, narrow, old) for layer, own in value.items()}
    if isinstance(value, dict):
        return (
            _thin(value, narrow or "model_type" in value, {})
            if all(type(k) is str for k in value)
            else value
        )
    if isinstance(value, list):
        return [_thin_value(key, item, narrow, old) for item in value]
    if type(value) is float and re.search(_NOISE, key):
        return 0.0
    if not _is_count(value):
        return value
    if re.search(_TOKENS, key) or (
        key == "window_size" and "patch_size" in old
    ):  # a tower's goes by its patches
        return value
    if (
        most := next((most for pattern, most in _FREE.items() if re.search(pattern, key)), None)
    ) is not None:
        return min(value, most)
    return _narrow_value(key, value, old) if narrow else value


def _narrow_value(key: str, value: int, old: Json) -> int:
    if re.search(_WIDTHS, key):
        return WIDTH
    if re.search(_HEAD_WIDTHS, key):
        return HEAD_WIDTH
    if re.search(_SHARED_HEADS, key):  # one for all heads, one for each, or in between
        return 1 if value == 1 else HEADS if value == old.get("num_attention_heads") else HEADS // 2
    if re.search(_HEAD_COUNTS, key):
        return HEADS
    return HEAD_WIDTH // 2 if key == "rotary_dim" else value


def _fit_derived_sizes(new: Json) -> None:
    """The sizes that families compute from others, and then check."""
    inner = WIDTH * (new.get("mamba_expand") or new.get("expand") or 2)
    derived = {"qk_head_dim": 2 * HEAD_WIDTH, "mamba_d_ssm": inner}
    if (
        new.get("attention_hidden_size", 0) and "mamba_expand" in new
    ):  # attention reads the embedding too
        derived |= {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * HEAD_WIDTH}
    derived |= dict.fromkeys(
        ["mamba_n_heads", "mamba_num_heads", "n_mamba_heads"], int(inner) // HEAD_WIDTH
    )
    derived |= {"num_heads": int(inner) // HEAD_WIDTH} if "expand" in new else {}
    new.update({key: value for key, value in derived.items() if new.get(key)})
    ropes = new.get("rope_parameters") or {}
    for rope in [ropes, *(own for own in ropes.values() if isinstance(own, dict))]:
        share = rope.get("partial_rotary_factor") or new.get("partial_rotary_factor") or 1
        pairs = max(int(HEAD_WIDTH * share) // 2, 1)
        if share != 1 and new.get("qk_rope_head_dim"):  # the share is that part of the head
            new["head_dim"] = int(HEAD_WIDTH / share)
        elif share != 1:
            for holder in (holder for holder in (rope, new) if "partial_rotary_factor" in holder):
                holder["partial_rotary_factor"] = 2 * pairs / HEAD_WIDTH
        if sections := len(rope.get("mrope_section") or ()):
            rope["mrope_section"] = [
                (pairs + index) // sections for index in reversed(range(sections))
            ]
        rope.update(
            {key: rope[key][:pairs] for key in ("short_factor", "long_factor") if key in rope}
        )
