"""Which few of a model's blocks a plan rehearses, and how often each further one counts."""

import copy
import math
from dataclasses import dataclass

from transformers import PreTrainedConfig

IN_NO_PATTERN = "first_k_dense_replace", "num_kv_shared_layers", "mlp_only_layers"  # blocks of another kind
EXPERTS_EVERY = "decoder_sparse_step", "moe_layer_interval", "expert_layer_period"  # so many blocks
SAME_WEIGHTS = {"full_attention", "sliding_attention"}

Kept = list[list[int]]  # for each stack of blocks, such as a language model's and a tower's


@dataclass(frozen=True)
class Scaling:
    """The whole model's figures are those of `small`, plus so many times what each deeper copy adds."""

    small: Kept
    deeper: list[tuple[Kept, float]]


def scaling_of(config: PreTrainedConfig) -> Scaling | None:
    """None where that would save nothing, or the blocks follow no pattern."""
    stacks = _stacks(config)
    if any(getattr(stack, key, 0) for stack in stacks for key in IN_NO_PATTERN):
        return None
    each = list(map(_of_one, stacks))
    if all(stack.num_hidden_layers <= 3 * _period(stack) for stack in stacks):
        return None
    small = [kept for kept, _ in each]
    deeper = [
        ([*small[:at], kept, *small[at + 1 :]], times) for at, (_, more) in enumerate(each) for kept, times in more
    ]
    return Scaling(small, deeper)


def with_only(config: PreTrainedConfig, blocks: Kept) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for stack, kept in zip(_stacks(config), blocks, strict=False):
        for key, values in _by_block(stack).items():
            setattr(stack, key, [values[index] for index in kept])
        stack.num_hidden_layers = len(kept)
    return config


def _of_one(stack: PreTrainedConfig) -> tuple[list[int], list[tuple[list[int], float]]]:
    depth, period = stack.num_hidden_layers, _period(stack)
    varying = {key: values for key, values in _by_block(stack).items() if any(v != values[0] for v in values)}
    kinds = varying.get("layer_types", [])
    only_windows_vary = len(varying) == 1 and set(kinds) == SAME_WEIGHTS and _every(stack) == 1
    if period > 2 and only_windows_vary and not stack.to_dict().get("per_layer_config"):
        last = sorted({kind: index for index, kind in enumerate(kinds)}.values())  # the peak is in one of these
        return last, [([index, *last], kinds.count(kinds[index]) - 1) for index in last]
    count = min(depth, max(2, period))
    deeper = list(range(min(count + period, depth))), max((depth - count) / period, 1)
    return list(range(count)), [deeper] if depth > count else []


def _stacks(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """The configs that each have a number of blocks."""

    def counted(parts: list) -> list[PreTrainedConfig]:
        return [part for part in parts if isinstance(getattr(part, "num_hidden_layers", None), int)]

    return counted([getattr(config, name, None) for name in config.sub_configs]) or counted([config])


def _by_block(stack: PreTrainedConfig) -> dict[str, list]:
    lists = {key: values for key, values in vars(stack).items() if isinstance(values, list) and key != "architectures"}
    return {key: values for key, values in lists.items() if len(values) == stack.num_hidden_layers}


def _every(stack: PreTrainedConfig) -> int:
    return math.lcm(*(count for count in map(vars(stack).get, EXPERTS_EVERY) if type(count) is int and count > 0))


def _period(stack: PreTrainedConfig) -> int:
    """After how many blocks their kinds repeat."""
    depth, lists = stack.num_hidden_layers, _by_block(stack).values()
    return math.lcm(_every(stack), *(next(n for n in range(1, depth + 1) if v[n:] == v[: depth - n]) for v in lists))
