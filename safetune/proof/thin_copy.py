"""A thin copy of a job's model, with random weights and no dropout, for the CPU and fp32."""

import inspect
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from safetune.data.sample import IGNORE, Example
from safetune.errors import UserError, first_line
from safetune.modalities import modality_of
from safetune.modalities.text import Modality
from safetune.model.base import Base
from safetune.model.thin import VOCABULARY, WIDTH, WINDOW, small_ids, thin_config
from safetune.model.towers import is_within, seeing_parts, towers
from safetune.objectives.policy import Policy
from safetune.recipe.adapter import TOWER_KEYS
from safetune.recipe.schema import Json, Recipe

MAX_PARAMETERS = 2**25
FIRST_ORDINARY_TOKEN = 8  # the ids below may be special
MEDIA_INPUTS = re.compile("pixel|image|audio|token_type|input_features")
# The first micro-batch is longer than a sliding window and than a tile, and the second is not.
ROW_LENGTHS = ((WINDOW + 3, WINDOW + 1), (WINDOW - 1, 3))
TILE_TOKENS = 2 * WINDOW
NOT_FINITE = "its logits are not finite"


class NoThinCopy(Exception):
    """No thin copy of the model runs. The message is the cause."""


@dataclass(frozen=True)
class ThinCopy:
    """The recipe and config of a thin copy, and the rows to try it on."""

    recipe: Recipe
    base: Base
    modality: Modality
    # Micro-batches with images, in this copy's token ids. They take the place of rows of text.
    media_batches: list[list[Example]] = field(default_factory=list)
    gain: float = 1.0  # the size of the weights that scale a state, such as a norm's

    @property
    def scale(self) -> int:
        """How many times as long as rows of text its rows are.

        Tiles grow by this factor too, or a trial would take minutes.
        """
        longest = max((len(row.input_ids) for row in chain(*self.media_batches)), default=0)
        return max(longest // ROW_LENGTHS[0][0], 1)

    def micro_batches(self, seed: int) -> list[list[Example]]:
        """Return micro-batches of random tokens. The same seed gives the same ones."""
        generator = np.random.default_rng(seed)
        micro_batches = []
        if self.media_batches:
            for rows in self.media_batches:
                micro_batches.append([self._with_random_answer(row, generator) for row in rows])
        else:
            for lengths in ROW_LENGTHS:
                micro_batches.append([self._random_row(length, generator) for length in lengths])
        return micro_batches

    def rows(self, seed: int) -> list[Example]:
        """Return the rows of all of `micro_batches`."""
        return list(chain(*self.micro_batches(seed)))

    def fill(self, model: nn.Module, inner: PreTrainedModel, nudge: float = 0.0) -> None:
        """Give a skeleton of this copy its weights, which are the same each time."""
        fill_with_noise(model, inner, nudge, seeing=bool(self.media_batches), gain=self.gain)

    def logits(self, model: nn.Module, row: Example) -> torch.Tensor:
        """Return [tokens - 1, vocabulary]: the model's own logits for each token but the first."""
        output = model(**self.modality.collate([row]), use_cache=False)
        logits = output.logits[0, -len(row.input_ids) :]
        if self.modality.row_encoder.label_shift:
            return logits[:-1]
        return logits[1:]

    def plain_loss(self, model: nn.Module, row: Example) -> torch.Tensor:
        """Return one row's summed loss, by the model's own forward pass."""
        if not self.modality.generates:
            scores = model(**self.modality.collate([row])).logits
            return F.softplus(scores).sum()
        labels = torch.from_numpy(row.labels[1:])
        return F.cross_entropy(self.logits(model, row), labels, reduction="sum")

    def our_loss(self, policy: Policy, rows: list[Example]) -> torch.Tensor:
        """Return the same loss for a micro-batch, as training computes it."""
        if not self.modality.generates:
            return F.softplus(policy.scores(rows)).sum()
        return policy.summed_loss(rows)

    def _random_tokens(self, count: int, generator: np.random.Generator) -> np.ndarray:
        stop = min(self.base.text_config.vocab_size, VOCABULARY // 2)
        return generator.integers(min(FIRST_ORDINARY_TOKEN, stop // 2), stop, count)

    def _random_row(self, length: int, generator: np.random.Generator) -> Example:
        ids = self._random_tokens(length, generator)
        row = replace(self.modality.blank(length), input_ids=ids, labels=np.append(IGNORE, ids[1:]))
        if row.source is not None:
            row = replace(row, source=self._random_tokens(length + 2, generator))
        return row

    def _with_random_answer(self, row: Example, generator: np.random.Generator) -> Example:
        in_prompt = row.labels == IGNORE
        ids = np.where(in_prompt, row.input_ids, self._random_tokens(len(row.labels), generator))
        return replace(row, input_ids=ids, labels=np.where(in_prompt, IGNORE, ids))


def thin_copy_for_text(recipe: Recipe, base: Base) -> tuple[ThinCopy, PreTrainedModel]:
    """Return the thinnest copy that runs on text, and its model without an adapter.

    Raises `NoThinCopy` if none runs.
    """
    text_only = recipe.changed({"adapter.train_tower": False, "adapter.train_projector": False})
    small_recipe = _small_recipe(text_only)
    shallow = not recipe.adapter.names_blocks

    # Text never runs the towers, so their sizes matter only where the config checks them.
    tower_names = modality_of(base.config).towers()
    attempts = [(True, tower_names)]
    if tower_names:
        attempts.append((True, []))
    attempts.append((False, tower_names))

    causes = []
    for narrow, kept_whole in attempts:
        model_inputs: Collection[str] = ()
        try:
            config = thin_config(base.config, narrow, shallow, kept_whole)
            thin_base = _thin_base(small_recipe, config, base)
            thin = ThinCopy(small_recipe, thin_base, modality_of(config))
            model = _filled_model(thin)
            model_inputs = inspect.signature(model.forward).parameters
            if _has_finite_loss(thin, model, thin.rows(0)[:1]):
                return thin, model
            causes.append(NOT_FINITE)
        except Exception as error:  # a family may raise anything at sizes it was not written for
            missing = _media_input_named_in(error, model_inputs)
            if missing and missing not in thin.modality.collate(thin.micro_batches(0)[0]):
                raise UserError(
                    f"{recipe.model.path} needs {missing} besides text, which rows do not give."
                ) from None
            causes.append(first_line(error))
    raise NoThinCopy(causes[0])


def thin_copy_for_media(
    recipe: Recipe, base: Base, modality: Modality
) -> tuple[ThinCopy, PreTrainedModel]:
    """Return a copy with thin towers too, for what the model's processor makes of a few images.

    Raises `NoThinCopy` if none runs.
    """
    media_batches = _with_thin_ids(modality.trial_rows(), base.config)
    depths = [False]
    if not recipe.adapter.names_blocks:
        depths.insert(0, True)

    causes = []
    for shallow in depths:
        try:
            config = thin_config(base.config, True, shallow)
            small_recipe = _small_recipe(recipe)
            thin_base = _thin_base(small_recipe, config, base)
            thin = ThinCopy(small_recipe, thin_base, modality, media_batches)
            if small_recipe.memory.tile_tokens:
                larger_tiles = {"memory.tile_tokens": TILE_TOKENS * thin.scale}
                thin = replace(thin, recipe=small_recipe.changed(larger_tiles))
            model = _filled_model(thin)
            if _has_finite_loss(thin, model, thin.micro_batches(0)[0]):
                return thin, model
            causes.append(NOT_FINITE)
        except Exception as error:  # a family may raise anything at sizes it was not written for
            causes.append(first_line(error))
    raise NoThinCopy(causes[0])


def fill_with_noise(
    model: nn.Module,
    inner: PreTrainedModel,
    nudge: float = 0.0,
    seeing: bool = False,
    gain: float = 1.0,
) -> None:
    """Fill a skeleton with seeded weights that keep each layer's output near one.

    `nudge` moves each weight by that fraction. Towers that are never run stay placeholders: all of
    them, or with `seeing` those that images do not reach. `gain` is the size of norms' weights.
    """
    idle_towers = towers(inner)
    if seeing:
        idle_towers = [name for name in idle_towers if name not in seeing_parts(inner)]
    idle = {p for name, p in inner.named_parameters() if is_within(name, idle_towers)}
    to_fill = {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter not in idle and parameter.is_floating_point()
    }
    count = sum(parameter.numel() for parameter in to_fill.values())
    if count > MAX_PARAMETERS:
        raise MemoryError(f"it has {count:,} parameters")

    generator = torch.Generator().manual_seed(0)
    for name, parameter in to_fill.items():
        noise = torch.randn(parameter.shape, generator=generator)
        noise += nudge * noise.flatten().flip(0).view(noise.shape)
        is_scale = (parameter.dim() < 2 and "bias" not in name) or "ia3_" in name
        if is_scale:
            parameter.data = gain * (1 + 0.1 * noise)
        else:
            parameter.data = noise * max(_fan_in(parameter), WIDTH) ** -0.5


def _fan_in(parameter: nn.Parameter) -> int:
    if parameter.dim() > 3:  # a convolution's kernel
        return parameter[0].numel()
    return max(parameter.shape[-1:], default=1)


def _thin_base(small_recipe: Recipe, config: PreTrainedConfig, base: Base) -> Base:
    return Base(small_recipe.model, config, None, adapted=base.adapted)


def _filled_model(thin: ThinCopy) -> PreTrainedModel:
    model = thin.base.skeleton()
    thin.fill(model, model)
    return model


@torch.no_grad()
def _has_finite_loss(thin: ThinCopy, model: nn.Module, rows: list[Example]) -> bool:
    return all(thin.plain_loss(model.train(), row).isfinite() for row in rows)


def _media_input_named_in(error: Exception, model_inputs: Collection[str]) -> str | None:
    """Return the first of the model's inputs for media that the error's message names."""
    for name in model_inputs:
        if MEDIA_INPUTS.search(name) and re.search(rf"[`' ]{name}\b", str(error)):
            return name
    return None


def _with_thin_ids(batches: list[list[Example]], config: PreTrainedConfig) -> list[list[Example]]:
    """Move the rows' tokens into the thin vocabulary. Special tokens keep their roles."""
    special_ids = small_ids(config)
    candidates = range(FIRST_ORDINARY_TOKEN, VOCABULARY // 2)
    ordinary_ids = [token for token in candidates if token not in special_ids.values()]

    def thin_id(token: int) -> int:
        return special_ids.get(token, ordinary_ids[token % len(ordinary_ids)])

    def renumbered(row: Example) -> Example:
        return replace(row, input_ids=np.array([thin_id(token) for token in row.input_ids]))

    return [list(map(renumbered, rows)) for rows in batches]


def _small_recipe(recipe: Recipe) -> Recipe:
    """Keep the keys that choose a code path, and shrink those that are sizes."""
    adapter_keys = {"method", "targets", "target_pattern", "exclude", "modules_to_save"}
    adapter = recipe.adapter.model_dump(include=adapter_keys | set(TOWER_KEYS))
    if recipe.adapter.positions_taken:
        adapter["virtual_tokens"] = 1
    if recipe.adapter.method in ("lora", "dora"):
        adapter |= {"r": 2, "alpha": 1}
    if recipe.adapter.expert_r:
        adapter["expert_r"] = 1

    model = recipe.model.model_dump(include={"path", "encoder", "pretrained", "trust_remote_code"})
    model["dtype"] = "fp32"
    if recipe.model.attn_implementation == "sdpa":
        model["attn_implementation"] = "sdpa"
    elif recipe.model.attn_implementation != "auto":  # the other kernels need a GPU
        model["attn_implementation"] = "eager"

    budget_may_checkpoint = recipe.memory.has_limit and recipe.adapter.method != "prefix"
    memory: Json = {"checkpointing": False}
    if recipe.memory.checkpointing or budget_may_checkpoint:
        memory = {"tile_tokens": TILE_TOKENS}

    changes = {"model": model, "adapter": adapter, "memory": memory, "zero.sequence_parallel": 1}
    return recipe.changed(changes)
