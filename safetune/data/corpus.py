"""A recipe's data, tokenized and ready to be put into batches."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from safetune.data.encode.encoder import Encoder
from safetune.data.encode.tokenize import TokenizeRequest, tokenize_tables, tokenizer_digest
from safetune.data.images import pixels as images
from safetune.data.images.count import most_images
from safetune.data.images.media import unpack_media
from safetune.data.images.pixels import StoredImage
from safetune.data.images.processor import Processor
from safetune.data.rows import Rules
from safetune.data.sample import IGNORE, Example, Sample
from safetune.data.schemas.labels import class_numbers, in_order
from safetune.data.selection import hold_out, number_in_order, pack, weigh
from safetune.data.sources import Table, as_sources, find_tables
from safetune.data.store import Store
from safetune.data.templates import DEFAULT_TEMPLATE, install_template
from safetune.errors import UserError
from safetune.recipe.data import DataSection
from safetune.recipe.schema import Recipe


class Corpus:
    """In file order: rows of a store, or with `bounds` packs of them. A pair's length is that of its longer side."""

    def __init__(
        self,
        store: Store,
        tables: list[Table],
        rows: np.ndarray,
        bounds: np.ndarray | None,
        by_client: bool = False,
        classes: Sequence[int] = (),
        has_source: bool = False,
        max_pixels: int | None = None,
    ) -> None:
        """`classes` has the number of each of the store's labels."""
        self._store, self._tables, self._rows, self._bounds = store, tables, rows, bounds
        self._has_source, self._max_pixels = has_source, max_pixels
        self._classes, second = classes, np.maximum(store.rows["second"][rows], 0)
        self.row_lengths = np.maximum(store.rows["length"][rows] - second, second)
        self.lengths = self.row_lengths if bounds is None else np.add.reduceat(self.row_lengths, bounds[:-1])
        self.groups = number_in_order(store.rows["client"][rows]) if by_client else None

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example | Sample:
        index = range(len(self))[index]
        if self._bounds is None:
            return self._sample(self._rows[index])
        rows = [self._row(row) for row in self._rows[self._bounds[index] : self._bounds[index + 1]]]
        positions = np.concatenate([np.arange(len(row.input_ids), dtype=np.int64) for row in rows])
        labels = np.concatenate([row.labels for row in rows])
        labels[positions == 0] = IGNORE  # or the row before would be asked to predict it
        origin = rows[0].origin + (f" and {len(rows) - 1} more" if len(rows) > 1 else "")
        return Example(np.concatenate([row.input_ids for row in rows]), labels, positions, origin=origin)

    def _sample(self, row: int) -> Example | Sample:
        record, whole, stored = self._store.rows[row], self._row(row), self._store.media(row)
        media = [side.opened(self._max_pixels, whole.origin) for side in unpack_media(stored)]
        if stored:
            whole = (
                replace(whole, media=media[0])
                if media
                else replace(whole, image=StoredImage(stored, None, whole.origin))
            )
        if record["label"] >= 0:
            return Sample([whole], {"label": self._classes[record["label"]]})
        if record["second"] < 0:
            return whole
        ids, labels = (np.split(values, [record["second"]]) for values in (whole.input_ids, whole.labels))
        if self._has_source:
            return Example(ids[0], labels[0], origin=whole.origin, source=ids[1])
        sides = zip(ids, labels, media or [None, None], strict=True)
        return Sample([Example(one, other, origin=whole.origin, media=own) for one, other, own in sides])

    def label_counts(self) -> np.ndarray:
        """By class."""
        return np.bincount(np.array(self._classes)[self._store.rows["label"][self._rows]])

    def _row(self, row: int) -> Example:
        record, fields = self._store.rows[row], self._store.fields(row)
        table = self._tables[record["table"]]
        origin = f"{Path(table.path).name} {table.unit} {record['number']}"
        return Example(fields.pop("input_ids"), fields.pop("labels"), extras=fields, origin=origin)

    def packed(self, capacity: int) -> "Corpus":
        order, bounds = pack(self.row_lengths, capacity)
        return Corpus(self._store, self._tables, self._rows[order], bounds)

    def places(self) -> set[tuple[int, int]]:
        """Each row's table and its number there, which do not depend on how it is tokenized."""
        records = self._store.rows[self._rows]
        return set(zip(records["table"].tolist(), records["number"].tolist(), strict=True))

    def numbers_by_table(self) -> list[tuple[Table, set[int]]]:
        places = self.places()
        return [(table, {number for index, number in places if index == at}) for at, table in enumerate(self._tables)]

    def content_hash(self) -> bytes:
        digest = hashlib.sha256(self._store.rows["content"][self._rows].tobytes() + self.lengths.tobytes())
        digest.update(b"" if self.groups is None else self.groups.tobytes())
        return digest.digest()


@dataclass(frozen=True)
class Data:
    train: Corpus
    eval: Corpus | None
    test: Corpus | None
    fingerprint: str  # a hash of the tokens, labels and media of `train` and `eval`, wherever their files are
    notes: list[str]  # what was truncated, left out or wasted, for the user to read
    kinds: set[str]
    templated: bool
    # A hash of what the rows say, of the tokenizer and of a template that is not ours: all but our own rules.
    raw: str = ""
    rules: Rules = Rules.CURRENT
    labels: Sequence[str] = ()  # by their numbers
    most_media: int = 0  # images in one of a vision-language model's rows

    @property
    def has_images(self) -> bool:
        return any([images.are_among(self.kinds), self.most_media])

    @property
    def longest(self) -> int:
        return max(int(rows.lengths.max()) for rows in (self.train, self.eval, self.test) if rows)

    @property
    def counts(self) -> dict[str, int]:
        return {name: len(rows.row_lengths) for name, rows in (("train", self.train), ("eval", self.eval)) if rows}


def load_data(
    recipe: Recipe,
    tokenizer: PreTrainedTokenizerBase,
    vocab_size: int,
    max_positions: int | None,
    progress: bool,
    client_column: str | None = None,
    keep_template: bool = False,
    only_eval: bool = False,
    stops: Sequence[int] = (),
    rules: Rules = Rules.CURRENT,
    encoder: type[Encoder] = Encoder,
    processor: Processor | None = None,
    head_labels: Sequence[str] = (),
) -> Data:
    """Leaves the chat template that was used, or none, on `tokenizer`. Ranks may all call it at once.

    With `keep_template`, the tokenizer has a trained run's already. With `only_eval`, `train` is the files of `eval`.
    `stops` are the stop tokens of the model's generation config. A `processor` is given for a model that sees images.
    `head_labels` are those of a classifier that the run starts from, whose order stays if the rows have the same.
    """
    data, seed, kind = recipe.data, recipe.train.seed, recipe.objective.kind
    split_seed = seed if data.split_seed is None else data.split_seed
    labels = ["false", "true"] if kind == "kto" else recipe.objective.labels
    named = {"eval": data.eval} if only_eval else {"train": data.train, "eval": data.eval, "test": data.test}
    fractions = {name: value for name, value in named.items() if isinstance(value, float)}
    sources = {name: value for name, value in named.items() if value is not None and not isinstance(value, float)}
    processor = processor if rules is Rules.CURRENT else None
    find = partial(find_tables, data=data, rules=rules, objective=kind, sees_images=bool(processor))
    tables = {key: find(own, f"data.{key}") for key, own in sources.items() if key != "train"}
    if "train" in sources:
        apart = [table.path for listed in tables.values() for table in listed]
        found = find(data.train, "data.train", apart=apart)
        tables = {"train": [table.cut_to(data.max_rows) if data.max_rows else table for table in found]} | tables
    every_table = [table for listed in tables.values() for table in listed]
    kinds = {table.layout.kind for table in every_table}
    encoder.check(recipe, kinds)
    if not only_eval:
        _refuse_idle_options(data, kinds, bool(fractions), client_column)
    most_media = most_images(every_table, data.ignore) if processor else 0
    if processor := processor if most_media else None:
        processor.begin(tokenizer, keep_template)
    needs_template = {"chat"} if processor else kinds & {"chat"}
    if not keep_template or (needs_template and not tokenizer.chat_template):
        install_template(tokenizer, recipe, kinds | needs_template)
    # The embeddings grow to hold the new tokens.
    vocab_size = max([vocab_size, *(token + 1 for token in tokenizer.convert_tokens_to_ids(recipe.model.new_tokens))])

    if recipe.objective.has_head and not keep_template and not kinds & {"chat", "prompted"}:
        tokenizer.chat_template = None  # so that a text is later scored as these rows were

    corpora: dict[str, Corpus] = {}
    notes = [note for table in every_table for note in table.notes]
    template = tokenizer.chat_template or ""
    weights = [source.weight for source in as_sources(data.train)]
    raw = [tokenizer_digest(tokenizer), template.removesuffix(DEFAULT_TEMPLATE), *weights]
    for name, listed in tables.items():
        keys = (data.group_by, client_column) if name == "train" else (None, None)
        request = TokenizeRequest(
            f"data.{name}", listed, data, vocab_size, encoder, *keys, tuple(stops), rules, processor
        )
        store = tokenize_tables(request, tokenizer, progress)
        raw += [] if name == "test" else [store.raw]
        notes += store.notes
        rows = {name: np.arange(len(store.rows))}
        if name == "train" and fractions:
            rows = hold_out(store.rows["group"], fractions, split_seed)
        if name == "train":
            of_source = np.array([table.source for table in listed])[store.rows["table"][rows[name]]]
            rows[name] = weigh(rows[name], of_source, weights, seed)
        by_client = name == "train" and client_column is not None
        labels = labels or in_order(store.labels, head_labels)
        classes = class_numbers(store.labels, labels, f"data.{name}")
        corpora |= {
            part: Corpus(store, listed, own, None, by_client, classes, encoder.has_source, data.max_pixels)
            for part, own in rows.items()
        }
    for corpus in corpora.values():
        _refuse_too_many_positions(corpus, max_positions)
    train = corpora["eval" if only_eval else "train"]
    notes += [_note_on_labels(train, labels)] if labels and not only_eval else []
    if data.packing:
        capacity = min(data.max_length, max_positions or data.max_length)
        corpora["train"] = train = train.packed(capacity)
        waste = 1 - train.lengths.sum() / (len(train) * capacity)
        packs = f"{len(train.row_lengths):,} rows in {len(train):,} packs of up to {capacity} tokens"
        notes.append(f"data.train: packing puts {packs}, and wastes {waste:.1%}.")
    hashes = b"".join(corpora[name].content_hash() for name in ("train", "eval") if name in corpora)
    fingerprint, of_raw = (hashlib.sha256(content).hexdigest() for content in (hashes, repr(raw).encode()))
    templated = bool(tokenizer.chat_template and kinds & {"chat", "prompted"})
    held_out = corpora.get("eval"), corpora.get("test")
    return Data(train, *held_out, fingerprint, notes, kinds, templated, of_raw, rules, labels, most_media)


def _note_on_labels(train: Corpus, labels: Sequence[str]) -> str:
    if len(labels) < 2:
        raise UserError(f"data.train: every row has the label {labels[0][:40]}, and a classifier needs two or more.")
    counts = list(zip_longest(labels, train.label_counts(), fillvalue=0))
    more = f" and {len(counts) - 20:,} more" if counts[20:] else ""
    return f"data.train: rows by label: {', '.join(f'{name!s:.40} {count:,}' for name, count in counts[:20])}{more}."


def _refuse_idle_options(data: DataSection, kinds: set[str], holds_out: bool, client_column: str | None) -> None:
    if data.packing and client_column:
        raise UserError(f"data.packing: a pack would mix rows that are split by {client_column}. Set it to false.")
    if data.group_by and not holds_out:
        raise UserError("data.group_by: nothing is held out. Set data.eval to a fraction such as 0.05, or remove it.")
    if data.split_seed is not None and not holds_out:
        raise UserError("data.split_seed: nothing is held out. Set data.eval to a fraction such as 0.05, or remove it.")
    if data.prompt_template and "prompted" not in kinds:
        raise UserError("data.prompt_template: the data has no prompt and completion rows to apply it to. Remove it.")


def _refuse_too_many_positions(corpus: Corpus, max_positions: int | None) -> None:
    longest = int(corpus.lengths.argmax())
    if max_positions is not None and corpus.lengths[longest] > max_positions:
        cause = f"has {corpus.lengths[longest]:,} tokens, but the model has only {max_positions:,} positions"
        raise UserError(f"{corpus[longest].origin}: {cause}. Lower data.max_length to {max_positions}.")
