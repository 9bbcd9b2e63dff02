"""A recipe's data once it is tokenized: a `Corpus` for each split, and `Data` for them all."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from safetune.data.encode.encoder import Encoder
from safetune.data.encode.prompts import NOT_FOR_REWARDS
from safetune.data.images.media import unpack_media
from safetune.data.images.pixels import StoredImage
from safetune.data.rows import plain_name
from safetune.data.sample import Example, PromptRow, Sample, pack_examples
from safetune.data.selection import number_in_order, pack
from safetune.data.sources import Table
from safetune.data.store import ABSENT, Store
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules


@dataclass(frozen=True)
class TokenizedTables:
    """A store, with what it takes to turn its rows back into examples."""

    store: Store
    tables: list[Table]
    encoder: Encoder
    classes: Sequence[int]  # the class number of each of the store's labels

    def sequence(self, row: int) -> Example:
        """Return all the tokens of a row as one sequence, even those of a pair."""
        record = self.store.rows[row]
        table = self.tables[record["table"]]
        fields = self.store.fields(row)
        input_ids = fields.pop("input_ids")
        labels = fields.pop("labels")
        origin = f"{table.name} {table.unit} {record['number']}"
        return Example(input_ids, labels, extras=fields, origin=origin)

    def sample(self, row: int) -> Example | Sample:
        """Return a row as training takes it. A pair or a labelled row is a `Sample`."""
        record = self.store.rows[row]
        whole = self.sequence(row)
        if record["values_size"]:
            return replace(whole, prompt_row=self._prompt_row(row))
        stored_media = self.store.media(row)
        max_pixels = self.encoder.data.max_pixels
        media = [side.opened(max_pixels, whole.origin) for side in unpack_media(stored_media)]
        if media:
            whole = replace(whole, media=media[0])
        elif stored_media:  # the one image of a captioning model
            whole = replace(whole, image=StoredImage(stored_media, None, whole.origin))

        if record["label"] != ABSENT:
            whole = replace(whole, extras=self.encoder.extras(whole.input_ids))
            return Sample([whole], {"label": self.classes[record["label"]]})
        if record["second"] == ABSENT:
            return whole

        ids = np.split(whole.input_ids, [record["second"]])
        labels = np.split(whole.labels, [record["second"]])
        if self.encoder.has_source:
            return Example(ids[0], labels[0], origin=whole.origin, source=ids[1])
        sides = []
        for side in range(2):
            extras = self.encoder.extras(ids[side])
            example = Example(ids[side], labels[side], extras=extras, origin=whole.origin)
            if media:
                example = replace(example, media=media[side])
            sides.append(example)
        return Sample(sides)

    def pack(self, rows: np.ndarray) -> Example:
        """Return these rows as one pack."""
        return as_one_pack([self.sequence(row) for row in rows])

    def _prompt_row(self, row: int) -> PromptRow:
        """A column that only other rows have is None, as it would be in a table."""
        stored = json.loads(self.store.values(row))
        names = []
        for table in self.tables:
            names += [name for name in table.names if plain_name(name) not in NOT_FOR_REWARDS]
        columns = dict.fromkeys(names) | stored["columns"]
        return PromptRow(int(self.store.rows["place"][row]), stored["prompt"], columns)


def as_one_pack(examples: Sequence[Example]) -> Example:
    """Return a pack of the examples, whose origin names the first."""
    origin = examples[0].origin
    if len(examples) > 1:
        origin += f" and {len(examples) - 1} more"
    return replace(pack_examples(examples), origin=origin)


class Corpus:
    """One split: a sequence of rows in file order, or of packs of rows.

    Attributes:
        row_lengths: The tokens of each row. A pair counts as its longer side.
        lengths: The tokens of each item, which is a row or a pack.
        groups: The number of each row's federated client, if rows are split by a column.
        left_out: For an evaluation split, how many more rows are not measured, by reason.
        trained_on: For an evaluation split, how many of its rows have a prompt that is trained on.
            Its figures are held-out figures only if this is 0.
        source_names: For an evaluation split, the name of each of the sources that `sources` gives.
    """

    def __init__(
        self,
        tokenized: TokenizedTables,
        rows: np.ndarray,
        pack_bounds: np.ndarray | None = None,
        by_client: bool = False,
    ) -> None:
        """`rows` index the store. Pack i has `rows[pack_bounds[i]:pack_bounds[i + 1]]`."""
        self.tokenized = tokenized
        self.store_rows = rows
        self._pack_bounds = pack_bounds
        first_side = np.maximum(self._column("second"), 0)
        self.row_lengths = np.maximum(first_side, self._column("length") - first_side)
        self.lengths = self.row_lengths
        if pack_bounds is not None:
            self.lengths = np.add.reduceat(self.row_lengths, pack_bounds[:-1])
        self.groups = number_in_order(self._column("client")) if by_client else None
        self.left_out: dict[str, int] = {}
        self.trained_on = 0
        self.source_names: list[str] = []

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example | Sample:
        index = range(len(self))[index]  # as a list does: from the end, or an IndexError
        if self._pack_bounds is None:
            return self.tokenized.sample(self.store_rows[index])
        rows = self.store_rows[self._pack_bounds[index] : self._pack_bounds[index + 1]]
        return self.tokenized.pack(rows)

    @property
    def longest(self) -> int:
        """The most tokens that an item has."""
        return int(self.lengths.max())

    @property
    def records(self) -> np.ndarray:
        """The store's record of each row."""
        return self.tokenized.store.rows[self.store_rows]

    def sources(self) -> np.ndarray:
        """Return, for each row, the place of its source in the recipe's list."""
        source_of_table = np.array([table.source for table in self.tokenized.tables])
        return source_of_table[self._column("table")]

    def source_of_each_row(self) -> list[str]:
        """Return the name of each held-out row's source."""
        return [self.source_names[source] for source in self.sources()]

    def distinct_size(self, is_counted: np.ndarray) -> tuple[int, int]:
        """Return how many distinct rows the mask [rows] selects, and their tokens."""
        rows = np.unique(self.store_rows[is_counted])
        return len(rows), int(self.tokenized.store.rows["length"][rows].sum())

    def packed(self, capacity: int) -> "Corpus":
        """Return the same rows in packs of at most `capacity` tokens."""
        order, bounds = pack(self.row_lengths, capacity)
        return Corpus(self.tokenized, self.store_rows[order], bounds)

    def label_counts(self) -> np.ndarray:
        """Return the number of rows of each class, by class number."""
        classes = np.array(self.tokenized.classes)
        return np.bincount(classes[self._column("label")])

    def places(self) -> set[tuple[int, int]]:
        """Return each row's table and its number there, which do not depend on its tokens."""
        tables = self._column("table").tolist()
        numbers = self._column("number").tolist()
        return set(zip(tables, numbers, strict=True))

    def numbers_by_table(self) -> list[tuple[Table, set[int]]]:
        """Return each table, with the numbers of its rows that are in this split."""
        numbers: list[set[int]] = [set() for _ in self.tokenized.tables]
        for table, number in self.places():
            numbers[table].add(number)
        return list(zip(self.tokenized.tables, numbers, strict=True))

    def content_hash(self) -> bytes:
        """Return a hash of the tokens, labels, media, packs and clients."""
        digest = hashlib.sha256(self._column("content").tobytes() + self.lengths.tobytes())
        if self.groups is not None:
            digest.update(self.groups.tobytes())
        return digest.digest()

    def _column(self, name: str) -> np.ndarray:
        return self.tokenized.store.rows[name][self.store_rows]


@dataclass(frozen=True)
class TrainingSummary:
    """What a run keeps of its training rows, so that `eval` and `generate` read others alike."""

    # The roles that its tables had. It is empty if they are unknown.
    roles: Sequence[str] = ()
    # Whether a number in a row may be a place in `objective.labels`.
    labels_by_place: bool = True
    # Whether any answer had reasoning.
    has_reasoning: bool = True
    # The hashes from `held_out.trained_keys`, or None if they are unknown.
    prompts: np.ndarray | None = None


class BatchStream(Protocol):
    """The global batches of a run whose rows are read as it goes. See `streaming/`."""

    longest: int  # the most tokens that an item can have
    batch_count: int  # of the whole run

    @property
    def left_out(self) -> int:
        """How many of the rows that were read so far were bad or too long."""

    def batch(self, number: int) -> list[Example | Sample]:
        """Return a batch. They count from 1, and going back far reads earlier rows again."""

    def position(self) -> Json:
        """Return a place at most a few batches back, for a checkpoint."""

    def resume(self, position: Json) -> None:
        """Go to a stored `position`, or raise `UserError` if the rows there have changed."""


@dataclass(frozen=True)
class Data:
    """The splits of a recipe's data, and what was learnt while reading them."""

    train: Corpus  # with a `stream`, only its first rows
    eval: Corpus | None
    test: Corpus | None
    # A hash of the tokens, labels and media of `train` and `eval`, wherever their files are.
    fingerprint: str
    # What was truncated, left out or wasted, for the user to read.
    notes: list[str]
    # The `Layout.kind` of every table.
    kinds: set[str]
    # Whether some rows went through the chat template.
    templated: bool
    # A hash of all that decides the tokens except our own rules: what the rows say, the tokenizer,
    # and a template that is not ours.
    raw: str = ""
    rules: Rules = Rules.CURRENT
    # The names of the classes, by their numbers.
    labels: Sequence[str] = ()
    # The most images in one row of a vision-language model.
    most_media: int = 0
    trained: TrainingSummary = field(default_factory=TrainingSummary)
    stream: BatchStream | None = None
    # The tokens that sampling may add to a row.
    answer_room: int = 0

    @property
    def splits(self) -> dict[str, Corpus]:
        """Those of `train`, `eval` and `test` that there are, by name."""
        splits = {"train": self.train, "eval": self.eval, "test": self.test}
        return {name: corpus for name, corpus in splits.items() if corpus is not None}

    @property
    def longest(self) -> int:
        """The tokens of the longest sequence in any split, with any answer that is sampled."""
        if self.stream:
            return self.stream.longest
        return max(corpus.longest for corpus in self.splits.values()) + self.answer_room

    @property
    def counts(self) -> dict[str, int]:
        """The numbers of rows in `train` and `eval`, which a run's identity records."""
        return {
            name: len(corpus.row_lengths) for name, corpus in self.splits.items() if name != "test"
        }
