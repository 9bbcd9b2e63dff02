"""A thin copy of a job's model, with random weights and no dropout, that runs on the CPU in fp32."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

from safetune.data.sample import IGNORE, Example
from safetune.errors import UserError, first_line
from safetune.modalities import modality_of
from safetune.modalities.text import Modality
from safetune.model.base import Base
from safetune.model.thin import VOCABULARY, WIDTH, WINDOW, small_ids, thin_config
from safetune.model.towers import is_within, seeing_parts, towers
from safetune.objectives.policy import Policy
from safetune.recipe.schema import TOWER_KEYS, Recipe

MOST_PARAMETERS = 2**25
MEDIA_INPUTS = "pixel|image|audio|token_type|input_features"
# The first micro-batch is longer than a sliding window and than a tile, and the second is not.
LENGTHS, TILE = ((WINDOW + 3, WINDOW + 1), (WINDOW - 1, 3)), 2 * WINDOW


@dataclass(frozen=True)
class ThinCopy:
    recipe: Recipe
    base: Base
    modality: Modality
    with_media: list[list[Example]] = field(
        default_factory=list
    )  # in place of rows of text, with this copy's ids

    @property
    def scale(self) -> int:
        """How many times as long its rows are as those of text. Tiles grow alike, or they would take minutes."""
        return (
            max(
                (len(row.input_ids) // LENGTHS[0][0] for rows in self.with_media for row in rows),
                default=1,
            )
            or 1
        )

    def micro_batches(self, seed: int) -> list[list[Example]]:
        draw, most = (
            np.random.default_rng(seed),
            min(self.base.text_config.vocab_size, VOCABULARY // 2),
        )

        def tokens(count: int) -> np.ndarray:
            return draw.integers(min(8, most // 2), most, count)  # clear of the special ones

        def row(length: int) -> Example:
            ids, blank = tokens(length), self.modality.blank(length)
            source = None if blank.source is None else tokens(length + 2)
            return replace(blank, input_ids=ids, labels=np.append(IGNORE, ids[1:]), source=source)

        def with_new_text(row: Example) -> Example:
            ids = np.where(row.labels == IGNORE, row.input_ids, tokens(len(row.labels)))
            return replace(row, input_ids=ids, labels=np.where(row.labels == IGNORE, IGNORE, ids))

        with_media = [list(map(with_new_text, rows)) for rows in self.with_media]
        return with_media or [[row(length) for length in lengths] for lengths in LENGTHS]

    def fill(self, model: nn.Module, inner: PreTrainedModel, nudge: float = 0.0) -> None:
        fill_with_noise(model, inner, nudge, bool(self.with_media))

    def logits(self, model: nn.Module, row: Example) -> torch.Tensor:
        """[tokens - 1, vocabulary]: for each token but the first, by the model's own forward pass on this row alone."""
        inputs, shift = self.modality.collate([row]), self.modality.row_encoder.label_shift
        logits = model(**inputs, use_cache=False).logits[0, -len(row.input_ids) :]
        return logits[:-1] if shift else logits[1:]

    def plain_loss(self, model: nn.Module, row: Example) -> torch.Tensor:
        """A sum, by the model's own forward pass on this row alone."""
        if not self.modality.generates:
            return F.softplus(model(**self.modality.collate([row])).logits).sum()
        return F.cross_entropy(
            self.logits(model, row), torch.from_numpy(row.labels[1:]), reduction="sum"
        )

    def our_loss(self, policy: Policy, rows: list[Example]) -> torch.Tensor:
        return (
            policy.summed_loss(rows)
            if self.modality.generates
            else F.softplus(policy.scores(rows)).sum()
        )


def find_thin_copy(recipe: Recipe, base: Base) -> tuple[ThinCopy, PreTrainedModel] | str:
    """The thinnest copy that runs, and its model with no adapter. Else why none runs."""
    small, causes = (
        _small_recipe(
            recipe.changed(dict.fromkeys(["adapter.train_tower", "adapter.train_projector"], False))
        ),
        [],
    )
    shallow = not recipe.adapter.names_blocks
    whole = modality_of(
        base.config
    ).towers()  # never run, so their sizes matter only where the config checks them
    for narrow, keep in (
        [(True, whole), (True, []), (False, whole)] if whole else [(True, whole), (False, whole)]
    ):
        inputs: Iterable[str] = ()
        try:
            config = thin_config(base.config, narrow, shallow, keep)
            thin = ThinCopy(
                small, Base(small.model, config, None, adapted=base.adapted), modality_of(config)
            )
            fill_with_noise(model := thin.base.skeleton(), model)
            inputs = inspect.signature(model.forward).parameters
            with torch.no_grad():
                if thin.plain_loss(model.train(), thin.micro_batches(0)[0][0]).isfinite():
                    return thin, model
            causes.append("its logits are not finite")
        except (
            Exception
        ) as error:  # a family's code may raise anything at sizes that it was not written for
            media = [name for name in inputs if re.search(MEDIA_INPUTS, name)]
            named = [name for name in media if re.search(rf"[`' ]{name}\b", str(error))]
            if named and named[0] not in thin.modality.collate(thin.micro_batches(0)[0]):
                raise UserError(
                    f"{recipe.model.path} needs {named[0]} besides text, which rows do not give."
                ) from None
            causes.append(first_line(error))
    return causes[0]


def thin_copy_with_media(
    recipe: Recipe, base: Base, modality: Modality
) -> tuple[ThinCopy, PreTrainedModel] | str:
    """The same with thin towers, for what the model's own processor makes of a few images."""
    ids, causes = small_ids(base.config), []
    others = [token for token in range(8, VOCABULARY // 2) if token not in ids.values()]

    def renumbered(row: Example) -> Example:
        return replace(
            row,
            input_ids=np.array(
                [ids.get(token, others[token % len(others)]) for token in row.input_ids]
            ),
        )

    rows = [list(map(renumbered, rows)) for rows in modality.trial_rows()]
    for shallow in {not recipe.adapter.names_blocks: None, False: None}:
        try:
            config, small = thin_config(base.config, True, shallow), _small_recipe(recipe)
            thin = ThinCopy(
                small, Base(small.model, config, None, adapted=base.adapted), modality, rows
            )
            thin = replace(
                thin,
                recipe=small.changed(
                    {"memory.tile_tokens": small.memory.tile_tokens and TILE * thin.scale}
                ),
            )
            thin.fill(model := thin.base.skeleton(), model)
            with torch.no_grad():
                if all(
                    thin.plain_loss(model.train(), row).isfinite()
                    for row in thin.micro_batches(0)[0]
                ):
                    return thin, model
            causes.append("its logits are not finite")
        except (
            Exception
        ) as error:  # a family's code may raise anything at sizes that it was not written for
            causes.append(first_line(error))
    return causes[0]


def _small_recipe(recipe: Recipe) -> Recipe:
    adapter = recipe.adapter.model_dump(
        include={
            "method",
            "targets",
            "target_pattern",
            "exclude",
            "modules_to_save",
            *TOWER_KEYS.split(),
        }
    )
    adapter |= {"virtual_tokens": 1} if recipe.adapter.positions_taken else {}
    adapter |= {"r": 2, "alpha": 1} if recipe.adapter.method in ("lora", "dora") else {}
    adapter |= {"expert_r": 1} if recipe.adapter.expert_r else {}
    model = recipe.model.model_dump(
        include={"path", "encoder", "pretrained", "trust_remote_code"}
    ) | {"dtype": "fp32"}
    if recipe.model.attn_implementation != "auto":  # other kernels than these need a GPU
        model["attn_implementation"] = (
            "sdpa" if recipe.model.attn_implementation == "sdpa" else "eager"
        )
    chosen_later = recipe.memory.budget and recipe.adapter.method != "prefix"
    memory = (
        {"tile_tokens": TILE}
        if recipe.memory.checkpointing or chosen_later
        else {"checkpointing": False}
    )
    return recipe.changed(
        {"model": model, "adapter": adapter, "memory": memory, "zero.sequence_parallel": 1}
    )


def fill_with_noise(
    model: nn.Module, inner: PreTrainedModel, nudge: float = 0.0, seeing: bool = False
) -> None:
    """With weights that keep each layer's output near one. Towers that are never run stay placeholders."""
    paths = [name for name in towers(inner) if not (seeing and name in seeing_parts(inner))]
    unreached = {
        parameter for name, parameter in inner.named_parameters() if is_within(name, paths)
    }
    named = [
        (name, p)
        for name, p in model.named_parameters()
        if p not in unreached and p.is_floating_point()
    ]
    if (count := sum(parameter.numel() for _, parameter in named)) > MOST_PARAMETERS:
        raise MemoryError(f"it has {count:,} parameters")
    draw = torch.Generator().manual_seed(0)
    for name, parameter in named:
        noise = torch.randn(parameter.shape, generator=draw)
        noise += nudge * noise.flatten().flip(0).view(noise.shape)
        inputs = (
            parameter[0].numel() if parameter.dim() > 3 else max(parameter.shape[-1:], default=1)
        )
        is_scale = (parameter.dim() < 2 and "bias" not in name) or "ia3_" in name
        parameter.data = 1 + 0.1 * noise if is_scale else noise * max(inputs, WIDTH) ** -0.5
