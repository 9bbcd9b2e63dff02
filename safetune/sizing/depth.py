"""Which few of a model's blocks a plan rehearses, and how often each further one counts."""

import copy
import math
import re
from dataclasses import dataclass

from transformers import PreTrainedConfig

IN_NO_PATTERN = (
    "first_k_dense_replace",
    "num_kv_shared_layers",
    "mlp_only_layers",
)  # blocks of another kind
EXPERTS_EVERY = "decoder_sparse_step", "moe_layer_interval", "expert_layer_period"  # so many blocks
DEPTHS = (
    ("num_encoder_layers", "num_hidden_layers", "depth"),
    ("num_decoder_layers", "decoder_layers"),
)  # an encoder-decoder has both
PICKED = "feature_layer|layers_indices|deepstack"
SAME_WEIGHTS = {"full_attention", "sliding_attention"}

Kept = list[list[int]]  # for each stack of blocks, such as a language model's and a tower's


@dataclass(frozen=True)
class BlockStack:
    config: PreTrainedConfig
    key: str  # of its number of blocks

    @property
    def depth(self) -> int:
        return getattr(self.config, self.key)


@dataclass(frozen=True)
class Scaling:
    """The whole model's figures are those of `small`, plus so many times what each deeper copy adds."""

    small: Kept
    deeper: list[tuple[Kept, float]]


def scaling_of(config: PreTrainedConfig) -> Scaling | None:
    """None where that would save nothing, or the blocks follow no pattern."""
    stacks = _stacks(config)
    if any(getattr(stack.config, key, 0) for stack in stacks for key in IN_NO_PATTERN):
        return None
    each = list(map(_of_one, stacks))
    if all(stack.depth <= 3 * _period(stack) for stack in stacks):
        return None
    small = [kept for kept, _ in each]
    deeper = [
        ([*small[:at], kept, *small[at + 1 :]], times)
        for at, (_, more) in enumerate(each)
        for kept, times in more
    ]
    return Scaling(small, deeper)


def with_only(config: PreTrainedConfig, blocks: Kept) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for stack, kept in zip(_stacks(config), blocks, strict=False):
        for key, values in _by_block(stack).items():
            setattr(stack.config, key, [values[index] for index in kept])
        setattr(stack.config, stack.key, len(kept))
    return config


def _of_one(stack: BlockStack) -> tuple[list[int], list[tuple[list[int], float]]]:
    depth, period = stack.depth, _period(stack)
    varying = {
        key: values
        for key, values in _by_block(stack).items()
        if any(v != values[0] for v in values)
    }
    kinds = varying.get("layer_types", [])
    only_windows_vary = len(varying) == 1 and set(kinds) == SAME_WEIGHTS and _every(stack) == 1
    if period > 2 and only_windows_vary and not stack.config.to_dict().get("per_layer_config"):
        last = sorted(
            {kind: index for index, kind in enumerate(kinds)}.values()
        )  # the peak is in one of these
        return last, [([index, *last], kinds.count(kinds[index]) - 1) for index in last]
    count = min(depth, max(2, period))
    deeper = list(range(min(count + period, depth))), max((depth - count) / period, 1)
    return list(range(count)), [deeper] if depth > count else []


def _stacks(config: PreTrainedConfig) -> list[BlockStack]:
    def counted(parts: list) -> list[BlockStack]:
        names = ([BlockStack(part, key) for key in keys] for part in parts for keys in DEPTHS)
        found = (
            [each for each in stacks if type(getattr(each.config, each.key, None)) is int]
            for stacks in names
        )
        return [stacks[0] for stacks in found if stacks]

    inner, text = (
        counted([getattr(config, name, None) for name in config.sub_configs]),
        config.get_text_config(decoder=True),
    )
    # A tower stays whole if the model reads from chosen blocks of it.
    return (
        [each for each in inner if each.config is text or not _picks_blocks(config, each.config)]
        if inner
        else counted([config])
    )


def _picks_blocks(*configs: PreTrainedConfig) -> bool:
    values = (
        value for config in configs for key, value in vars(config).items() if re.search(PICKED, key)
    )
    return any(value not in (None, -1, -2, []) for value in values)


def _by_block(stack: BlockStack) -> dict[str, list]:
    lists = {
        key: values
        for key, values in vars(stack.config).items()
        if isinstance(values, list) and key != "architectures"
    }
    return {key: values for key, values in lists.items() if len(values) == stack.depth}


def _every(stack: BlockStack) -> int:
    return math.lcm(
        *(
            count
            for count in map(vars(stack.config).get, EXPERTS_EVERY)
            if type(count) is int and count > 0
        )
    )


def _period(stack: BlockStack) -> int:
    """After how many blocks their kinds repeat."""
    depth, lists = stack.depth, _by_block(stack).values()
    return math.lcm(
        _every(stack),
        *(next(n for n in range(1, depth + 1) if v[n:] == v[: depth - n]) for v in lists),
    )
