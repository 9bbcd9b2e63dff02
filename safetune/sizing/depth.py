"""Which few of a model's blocks a plan rehearses, and how often each further one counts."""

import copy
import math
import re
from dataclasses import dataclass

from transformers import PreTrainedConfig

from safetune.model.weights.formats.supported import released_format

# Config keys that make some blocks of another kind, in no repeating pattern.
IRREGULAR_KEYS = ("first_k_dense_replace", "num_kv_shared_layers", "mlp_only_layers")
# Config keys that put experts in every so many blocks.
EXPERT_INTERVAL_KEYS = ("decoder_sparse_step", "moe_layer_interval", "expert_layer_period")
# The names that a stack's number of blocks may have. An encoder-decoder has one of each.
DEPTH_KEYS = ("num_encoder_layers", "num_hidden_layers", "depth")
DECODER_DEPTH_KEYS = ("num_decoder_layers", "decoder_layers")
# Config keys that name the blocks of a tower whose outputs the model reads.
CHOSEN_BLOCK_KEYS = re.compile("feature_layer|layers_indices|deepstack")
WINDOW_LAYER_TYPES = {"full_attention", "sliding_attention"}  # these have the same weights
LEAST_PERIODS_TO_SCALE = 3  # up to this depth, one whole rehearsal costs less than two shallow ones

# The indices of the blocks to keep in each stack, such as a language model's and a tower's.
KeptBlocks = list[list[int]]


@dataclass(frozen=True)
class DeeperCopy:
    """A rehearsal with more blocks than the smallest, and how often what it adds counts."""

    blocks: KeptBlocks
    times: float
    # The depth of the stack that has grown, if that is the stack which runs last. Otherwise 0.
    last_stack_depth: int = 0


@dataclass(frozen=True)
class Scaling:
    """The whole model's figures are those of `small`, plus what each deeper copy adds to them."""

    small: KeptBlocks
    deeper: list[DeeperCopy]

    def copy_for_plain_blocks(self, count: int) -> DeeperCopy | None:
        """Return a copy that has more of the model's last `count` blocks, if one stack has all."""
        return next((deeper for deeper in self.deeper if deeper.last_stack_depth >= count), None)


@dataclass(frozen=True)
class BlockStack:
    """A sequence of blocks, as the config that describes it and the key of their number."""

    config: PreTrainedConfig
    depth_key: str

    @property
    def depth(self) -> int:
        """The number of blocks."""
        return getattr(self.config, self.depth_key)

    @property
    def per_block_settings(self) -> dict[str, list]:
        """The config's lists that have one value for each block, by their keys."""
        return {
            key: values
            for key, values in vars(self.config).items()
            if isinstance(values, list) and len(values) == self.depth and key != "architectures"
        }

    @property
    def expert_interval(self) -> int:
        """After how many blocks the places of experts repeat."""
        intervals = [vars(self.config).get(key) for key in EXPERT_INTERVAL_KEYS]
        return math.lcm(*(count for count in intervals if type(count) is int and count > 0))

    @property
    def period(self) -> int:
        """After how many blocks their kinds repeat."""
        periods = map(_period_of, self.per_block_settings.values())
        return math.lcm(self.expert_interval, *periods)


def scaling_of(config: PreTrainedConfig, least_depth: int = 2) -> Scaling | None:
    """Return how to scale a model, or None if that saves nothing or its blocks have no pattern.

    The smallest rehearsal has at least `least_depth` blocks of each stack.
    """
    stacks = _stacks(config)
    for stack in stacks:
        if any(getattr(stack.config, key, 0) for key in IRREGULAR_KEYS):
            return None
    released = released_format(config)
    if released and released.differs_by_block([stack.depth for stack in stacks]):
        return None
    if all(stack.depth <= LEAST_PERIODS_TO_SCALE * stack.period for stack in stacks):
        return None

    by_stack = [_scaling_of_stack(stack, least_depth) for stack in stacks]
    small = [scaling.small[0] for scaling in by_stack]
    deeper = []
    for index, scaling in enumerate(by_stack):
        last_stack_depth = 0
        if stacks[index] is _last_to_run(config, stacks):
            last_stack_depth = stacks[index].depth
        for copy_of_stack in scaling.deeper:  # one stack grows while the others stay small
            blocks = [*small[:index], *copy_of_stack.blocks, *small[index + 1 :]]
            deeper.append(DeeperCopy(blocks, copy_of_stack.times, last_stack_depth))
    return Scaling(small, deeper)


def scaling_after_dense_blocks(config: PreTrainedConfig) -> Scaling | None:
    """Return how to scale a mixture whose first few blocks are dense, as DeepSeek's are.

    That holds only where activations are offloaded. Otherwise the peak may lie in a dense block of
    a shallow model, and in the last block of a deep one.
    """
    stacks = _stacks(config)
    if len(stacks) != 1 or stacks[0].period > 1:
        return None
    stack = stacks[0]
    irregular = {key for key in IRREGULAR_KEYS if getattr(stack.config, key, 0)}
    if irregular != {"first_k_dense_replace"}:
        return None
    small_depth = stack.config.first_k_dense_replace + 2
    if stack.depth <= 2 * small_depth:
        return None
    deeper = DeeperCopy([list(range(small_depth + 1))], times=stack.depth - small_depth)
    return Scaling([list(range(small_depth))], [deeper])


def with_only(config: PreTrainedConfig, blocks: KeptBlocks) -> PreTrainedConfig:
    """Return a copy of the config with only these blocks. Stacks without a list keep all theirs."""
    config = copy.deepcopy(config)
    for stack, kept in zip(_stacks(config), blocks, strict=False):
        for key, values in stack.per_block_settings.items():
            setattr(stack.config, key, [values[index] for index in kept])
        setattr(stack.config, stack.depth_key, len(kept))
    return config


def _last_to_run(config: PreTrainedConfig, stacks: list[BlockStack]) -> BlockStack:
    """Return the stack whose blocks come before the head: the language model's, or a decoder's."""
    text_config = config.get_text_config(decoder=True)
    of_text = [stack for stack in stacks if stack.config is text_config]
    return (of_text or stacks)[-1]


def _scaling_of_stack(stack: BlockStack, least_depth: int) -> Scaling:
    """Return the scaling of a model that has only this stack."""
    # A block with a sliding window is gathered in two units, so a prefetch of 2 spans two blocks.
    if stack.period > 2 and _only_windows_vary(stack) and least_depth <= 3:
        return _scaling_by_layer_type(stack.config.layer_types)

    periods = math.ceil(least_depth / stack.period)
    small_depth = min(stack.depth, periods * stack.period)
    small = [list(range(small_depth))]
    if small_depth == stack.depth:
        return Scaling(small, deeper=[])
    deeper_depth = min(small_depth + stack.period, stack.depth)
    further_periods = max((stack.depth - small_depth) / stack.period, 1)
    return Scaling(small, [DeeperCopy([list(range(deeper_depth))], further_periods)])


def _only_windows_vary(stack: BlockStack) -> bool:
    """Return whether the blocks differ only in having a sliding window or none."""
    varying_keys = []
    for key, values in stack.per_block_settings.items():
        if any(value != values[0] for value in values):
            varying_keys.append(key)
    return (
        varying_keys == ["layer_types"]
        and set(stack.config.layer_types) == WINDOW_LAYER_TYPES
        and stack.expert_interval == 1
        and not stack.config.to_dict().get("per_layer_config")
    )


def _scaling_by_layer_type(layer_types: list[str]) -> Scaling:
    """Rehearse one block of each type in place of a long period: its last, which has the peak."""
    last_of_type = {layer_type: index for index, layer_type in enumerate(layer_types)}
    small = sorted(last_of_type.values())
    deeper = []
    for index in small:
        others_of_type = layer_types.count(layer_types[index]) - 1
        deeper.append(DeeperCopy([[index, *small]], others_of_type))
    return Scaling([small], deeper)


def _period_of(values: list) -> int:
    """Return the shortest shift under which the list repeats itself."""
    count = len(values)
    return next(shift for shift in range(1, count + 1) if values[shift:] == values[: count - shift])


def _stacks(config: PreTrainedConfig) -> list[BlockStack]:
    """Return the stacks of blocks that a plan may shorten."""
    inner_stacks = []
    for name in config.sub_configs:
        inner_stacks += _own_stacks(getattr(config, name, None))
    if not inner_stacks:
        return _own_stacks(config)

    # A tower stays whole if the model reads from chosen blocks of it.
    text_config = config.get_text_config(decoder=True)
    stacks = []
    for stack in inner_stacks:
        is_read_by_block = _chooses_blocks(config) or _chooses_blocks(stack.config)
        if stack.config is text_config or not is_read_by_block:
            stacks.append(stack)
    return stacks


def _own_stacks(config: PreTrainedConfig | None) -> list[BlockStack]:
    """Return the stacks whose depth this config gives itself, and not in a sub-config."""
    stacks = []
    for names in (DEPTH_KEYS, DECODER_DEPTH_KEYS):
        present = [key for key in names if type(getattr(config, key, None)) is int]
        if present:
            stacks.append(BlockStack(config, present[0]))
    return stacks


def _chooses_blocks(config: PreTrainedConfig) -> bool:
    """Return whether the config names blocks to read from, other than the last two."""
    for key, value in vars(config).items():
        if CHOSEN_BLOCK_KEYS.search(key) and value not in (None, -1, -2, []):
            return True
    return False
