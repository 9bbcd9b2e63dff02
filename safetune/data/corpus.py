"""A recipe's data, tokenized and ready to be put into batches."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest

import numpy as np
from transformers import PreTrainedTokenizerBase

from safetune.data.encode.encoder import Encoder, Encoding
from safetune.data.encode.tokenize import TokenizeRequest, tokenize_tables, tokenizer_digest
from safetune.data.held_out import question_keys, trained_keys, were_trained_on
from safetune.data.images import pixels as images
from safetune.data.images.count import most_images
from safetune.data.images.media import unpack_media
from safetune.data.images.pixels import StoredImage
from safetune.data.images.processor import Processor
from safetune.data.sample import IGNORE, Example, Sample
from safetune.data.schemas.labels import are_places, class_numbers, in_order, single_labels
from safetune.data.schemas.layouts import Schema
from safetune.data.selection import hold_out, number_in_order, pack, weigh
from safetune.data.sources import Table, as_sources, find_tables
from safetune.data.store import Store
from safetune.data.templates import DEFAULT_TEMPLATE, install_template, own_template
from safetune.errors import UserError, counted
from safetune.recipe.data import DataSection
from safetune.recipe.schema import Recipe
from safetune.recipe.versions import Rules


class Corpus:
    """In file order: rows of a store, or with `bounds` packs of them. A pair's length is that of its longer side."""

    def __init__(
        self,
        store: Store,
        tables: list[Table],
        rows: np.ndarray,
        encoder: Encoder,
        bounds: np.ndarray | None = None,
        by_client: bool = False,
        classes: Sequence[int] = (),
    ) -> None:
        """`classes` has the number of each of the store's labels."""
        self._store = store
        self._tables = tables
        self._rows = rows
        self._encoder = encoder
        self._bounds = bounds
        self._classes = classes
        second = np.maximum(store.rows["second"][rows], 0)
        self.row_lengths = np.maximum(store.rows["length"][rows] - second, second)
        self.lengths = (
            self.row_lengths if bounds is None else np.add.reduceat(self.row_lengths, bounds[:-1])
        )
        self.groups = number_in_order(store.rows["client"][rows]) if by_client else None
        # Of held-out rows: how many more there are, by the reason for which they are not measured.
        self.left_out: dict[str, int] = {}
        self.is_trained_on = (
            False  # all of them, as when `data.eval` names the training file itself
        )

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
        return Example(
            np.concatenate([row.input_ids for row in rows]), labels, positions, origin=origin
        )

    def _sample(self, row: int) -> Example | Sample:
        record, whole, stored = self._store.rows[row], self._row(row), self._store.media(row)
        media = [
            side.opened(self._encoder.data.max_pixels, whole.origin)
            for side in unpack_media(stored)
        ]
        if stored:
            whole = (
                replace(whole, media=media[0])
                if media
                else replace(whole, image=StoredImage(stored, None, whole.origin))
            )
        if record["label"] >= 0:
            return Sample(
                [replace(whole, extras=self._encoder.extras(whole.input_ids))],
                {"label": self._classes[record["label"]]},
            )
        if record["second"] < 0:
            return whole
        ids, labels = (
            np.split(values, [record["second"]]) for values in (whole.input_ids, whole.labels)
        )
        if self._encoder.has_source:
            return Example(ids[0], labels[0], origin=whole.origin, source=ids[1])
        sides = zip(ids, labels, media or [None, None], strict=True)
        extras = self._encoder.extras
        return Sample(
            [
                Example(one, other, extras=extras(one), origin=whole.origin, media=own)
                for one, other, own in sides
            ]
        )

    def label_counts(self) -> np.ndarray:
        """By class."""
        return np.bincount(np.array(self._classes)[self._store.rows["label"][self._rows]])

    def _row(self, row: int) -> Example:
        record, fields = self._store.rows[row], self._store.fields(row)
        table = self._tables[record["table"]]
        origin = f"{table.name} {table.unit} {record['number']}"
        return Example(fields.pop("input_ids"), fields.pop("labels"), extras=fields, origin=origin)

    def packed(self, capacity: int) -> "Corpus":
        order, bounds = pack(self.row_lengths, capacity)
        return Corpus(self._store, self._tables, self._rows[order], self._encoder, bounds)

    def places(self) -> set[tuple[int, int]]:
        """Each row's table and its number there, which do not depend on how it is tokenized."""
        records = self._store.rows[self._rows]
        return set(zip(records["table"].tolist(), records["number"].tolist(), strict=True))

    def numbers_by_table(self) -> list[tuple[Table, set[int]]]:
        places = self.places()
        return [
            (table, {number for index, number in places if index == at})
            for at, table in enumerate(self._tables)
        ]

    def content_hash(self) -> bytes:
        digest = hashlib.sha256(
            self._store.rows["content"][self._rows].tobytes() + self.lengths.tobytes()
        )
        digest.update(b"" if self.groups is None else self.groups.tobytes())
        return digest.digest()


@dataclass(frozen=True)
class Trained:
    """What a run keeps of its training rows, so that `eval` and `generate` read other rows as it did."""

    roles: Sequence[str] = ()  # those that its tables had. Empty if they are unknown
    labels_by_place: bool = True  # whether a number in a row may be a place in `objective.labels`
    has_reasoning: bool = True  # in any answer
    prompts: np.ndarray | None = None  # see `trained_keys`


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
    trained: Trained = Trained()

    @property
    def has_images(self) -> bool:
        return any([images.are_among(self.kinds), self.most_media])

    @property
    def longest(self) -> int:
        return max(int(rows.lengths.max()) for rows in (self.train, self.eval, self.test) if rows)

    @property
    def counts(self) -> dict[str, int]:
        return {
            name: len(rows.row_lengths)
            for name, rows in (("train", self.train), ("eval", self.eval))
            if rows
        }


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
    base_template: str | None = None,
    trained: Trained | None = None,
    new_files: bool = False,
) -> Data:
    """Leaves the chat template that was used, or none, on `tokenizer`. Ranks may all call it at once.

    With `keep_template`, the tokenizer has a trained run's already, and `base_template` is the one that it came with.
    With `only_eval`, `train` is the files of `eval`, and `trained` tells of the rows that the run was trained on.
    With `new_files`, the run has not read them before.
    `stops` are the stop tokens of the model's generation config. A `processor` is given for a model that sees images.
    `head_labels` are those of a classifier that the run starts from, whose order stays if the rows have the same.
    """
    data = recipe.data
    if rules < Rules.VERSION_1:
        processor = None
    tables, notes = _find_all(
        data, Schema(recipe.objective.kind, rules, bool(processor), new_files=new_files), only_eval
    )
    every_table = [table for listed in tables.values() for table in listed]
    kinds = {table.layout.kind for table in every_table}
    encoder.check(recipe, kinds)
    if not only_eval:
        _refuse_idle_options(data, every_table, client_column)
    most_media = most_images(every_table, data.ignore) if processor else 0
    if data.supervise != "answers" and (encoder is not Encoder or most_media or "tokens" in kinds):
        raise UserError(
            "data.supervise: prompts are learnt only in a causal model's sft on text. Set it to answers."
        )
    base_template = base_template or own_template(tokenizer)
    _choose_the_template(recipe, tokenizer, kinds, rules, keep_template, processor, most_media)
    encoding = Encoding(
        recipe, rules, tuple(stops), max_positions, base_template, processor if most_media else None
    )
    # The embeddings grow to hold the new tokens.
    vocab_size = max(
        [
            vocab_size,
            *(token + 1 for token in tokenizer.convert_tokens_to_ids(recipe.model.new_tokens)),
        ]
    )

    corpora: dict[str, Corpus] = {}
    labels = ["false", "true"] if recipe.objective.kind == "kto" else recipe.objective.labels
    trained = trained or Trained()
    weights = [source.weight for source in as_sources(data.train)]
    raw = [
        tokenizer_digest(tokenizer),
        (tokenizer.chat_template or "").removesuffix(DEFAULT_TEMPLATE),
        *weights,
    ]
    reading = encoder(tokenizer, encoding)
    for name, listed in tables.items():  # `train` is first
        key = f"data.{name}"
        columns = (data.group_by, client_column) if name == "train" else (None, None)
        store = tokenize_tables(
            TokenizeRequest(key, listed, vocab_size, encoder, encoding, *columns),
            tokenizer,
            progress,
        )
        if name != "test":
            raw.append(store.raw)
        notes += store.notes
        found = single_labels(store.labels, labels, key) if rules is Rules.CURRENT else store.labels
        labels = labels or in_order(found, head_labels)
        parts = {name: np.arange(len(store.rows))}
        if name == "train":
            parts = _drawn(store, listed, recipe, rules)
            roles = sorted(set.union(*(set(table.layout.columns) for table in listed)))
            trained = Trained(roles)
            if rules is Rules.CURRENT:
                prompts = trained_keys(store.rows[parts["train"]])
                trained = Trained(roles, are_places(found, labels), store.has_reasoning, prompts)
        classes = class_numbers(found, labels, key, trained.labels_by_place)
        for part, rows in parts.items():
            corpus = partial(Corpus, store, listed, encoder=reading, classes=classes)
            if part == "train":
                corpora[part] = corpus(rows, by_client=client_column is not None)
            else:
                corpora[part] = _held_out(corpus, store, rows, trained, f"data.{part}", notes)

    for each in corpora.values():
        _refuse_too_many_positions(each, max_positions)
    train = corpora["eval" if only_eval else "train"]
    if labels and not only_eval:
        notes.append(_note_on_labels(train, labels))
    if data.packing:
        capacity = min(data.max_length, max_positions or data.max_length)
        corpora["train"] = train = train.packed(capacity)
        waste = 1 - train.lengths.sum() / (len(train) * capacity)
        packs = (
            f"{len(train.row_lengths):,} rows in {len(train):,} packs of up to {capacity} tokens"
        )
        notes.append(f"data.train: packing puts {packs}, and wastes {waste:.1%}.")
    hashes = b"".join(corpora[name].content_hash() for name in ("train", "eval") if name in corpora)
    return Data(
        train=train,
        eval=corpora.get("eval"),
        test=corpora.get("test"),
        fingerprint=hashlib.sha256(hashes).hexdigest(),
        notes=notes,
        kinds=kinds,
        templated=bool(tokenizer.chat_template and kinds & {"chat", "prompted"}),
        raw=hashlib.sha256(repr(raw).encode()).hexdigest(),
        rules=rules,
        labels=labels,
        most_media=most_media,
        trained=trained,
    )


def _find_all(
    data: DataSection, schema: Schema, only_eval: bool
) -> tuple[dict[str, list[Table]], list[str]]:
    """The tables of `train`, `eval` and `test`, where these are no fractions, and the notes on them."""
    tables = {}
    for name, named in {"eval": data.eval, "test": None if only_eval else data.test}.items():
        if named is not None and not isinstance(named, float):
            tables[name] = find_tables(named, f"data.{name}", data, schema)
    measured = [table for listed in tables.values() for table in listed]
    notes = [note for table in measured for note in table.notes]
    if only_eval:
        return tables, notes

    train = find_tables(
        data.train, "data.train", data, schema, held_out_files=[table.path for table in measured]
    )
    notes = [note for table in train for note in table.notes] + notes
    versions = {table.version for table in measured}
    shared = [table.name for table in train if table.version in versions]
    if schema.rules is Rules.CURRENT and 0 < len(shared) < len(train):
        notes.append(f"data.train: {', '.join(shared)} is left out, since it is held out.")
        train = [table for table in train if table.version not in versions]
    if data.max_rows:
        train = [table.cut_to(data.max_rows) for table in train]
    return {"train": train} | tables, notes


def _choose_the_template(
    recipe: Recipe,
    tokenizer: PreTrainedTokenizerBase,
    kinds: set[str],
    rules: Rules,
    keep_template: bool,
    processor: Processor | None,
    most_media: int,
) -> None:
    if processor and most_media:
        processor.begin(tokenizer, keep_template)
        kinds = kinds | {"chat"}
    elif processor and rules is Rules.CURRENT and not keep_template:
        tokenizer.chat_template = processor.template_file or tokenizer.chat_template
    if not keep_template or ("chat" in kinds and not tokenizer.chat_template):
        install_template(tokenizer, recipe, kinds)
    if recipe.objective.has_head and not keep_template and not kinds & {"chat", "prompted"}:
        tokenizer.chat_template = None  # so that a text is later scored as these rows were


def _drawn(
    store: Store, tables: list[Table], recipe: Recipe, rules: Rules
) -> dict[str, np.ndarray]:
    """The rows of `train`, as often as their weights say, and those of each fraction that is held out of it."""
    data, rows = recipe.data, store.rows
    fractions = {
        name: value
        for name, value in (("eval", data.eval), ("test", data.test))
        if isinstance(value, float)
    }
    parts = {"train": np.arange(len(rows))}
    if fractions:
        groups, seed = rows["group"], recipe.train.seed
        own_row = None
        if rules is Rules.CURRENT:
            seed = 0
            keys = question_keys(rows)
            if (
                not data.group_by and keys.min() != keys.max()
            ):  # copies of one row can only be drawn one by one
                _, first_piece, own_row = np.unique(groups, return_index=True, return_inverse=True)
                groups = keys[first_piece][own_row]  # the samples of one row stay together
        parts = hold_out(
            groups, fractions, seed if data.split_seed is None else data.split_seed, own_row
        )
    train = parts["train"][rows["length"][parts["train"]] > 0]
    if not len(train):
        raise UserError(
            "data.train: every row that is not held out is too long. Raise data.max_length."
        )
    sources = np.array([table.source for table in tables])[rows["table"][train]]
    weights = [source.weight for source in as_sources(data.train)]
    return parts | {"train": weigh(train, sources, weights, recipe.train.seed)}


def _held_out(
    corpus_of: Callable[[np.ndarray], Corpus],
    store: Store,
    rows: np.ndarray,
    trained: Trained,
    key: str,
    notes: list[str],
) -> Corpus:
    """Those of the `rows` that can be measured."""
    kept = rows[store.rows["length"][rows] > 0]
    if not len(kept):
        raise UserError(f"{key}: every row that is held out is too long. Raise data.max_length.")
    left_out = {"too long": len(rows) - len(kept)}
    if len(rows) == len(
        store.rows
    ):  # else they are drawn from the training rows that could be read
        left_out["bad"] = store.skipped
    seen = np.zeros(len(kept), bool)
    if trained.prompts is not None:
        seen = were_trained_on(store.rows, trained.prompts)[kept]
    if seen.all():  # then it is the training rows that the user wants measured
        notes.append(
            f"{key}: all its prompts are in data.train, so its scores show what is learnt by heart."
        )
    elif seen.any():
        notes.append(
            f"{key}: left out, since data.train has the same prompt: {counted(int(seen.sum()), 'row')}."
        )
        left_out["trained on"] = int(seen.sum())
        kept = kept[~seen]
    corpus = corpus_of(kept)
    corpus.left_out = {reason: count for reason, count in left_out.items() if count}
    corpus.is_trained_on = bool(seen.all())
    return corpus


def _note_on_labels(train: Corpus, labels: Sequence[str]) -> str:
    if len(labels) < 2:
        raise UserError(
            f"data.train: every row has the label {labels[0][:40]}, and a classifier needs two or more."
        )
    counts = list(zip_longest(labels, train.label_counts(), fillvalue=0))
    more = f" and {len(counts) - 20:,} more" if counts[20:] else ""
    return f"data.train: rows by label: {', '.join(f'{name!s:.40} {count:,}' for name, count in counts[:20])}{more}."


def _refuse_idle_options(data: DataSection, tables: list[Table], client_column: str | None) -> None:
    holds_out = isinstance(data.eval, float) or isinstance(data.test, float)
    if data.packing and client_column:
        raise UserError(
            f"data.packing: a pack would mix rows that are split by {client_column}. Set it to false."
        )
    if data.group_by and not holds_out:
        raise UserError(
            "data.group_by: nothing is held out. Set data.eval to a fraction such as 0.05, or remove it."
        )
    if data.split_seed is not None and not holds_out:
        raise UserError(
            "data.split_seed: nothing is held out. Set data.eval to a fraction such as 0.05, or remove it."
        )
    if data.prompt_template and not any(map(_takes_a_prompt_template, tables)):
        raise UserError(
            "data.prompt_template: the data has no prompt and completion rows to apply it to. Remove it."
        )


def _takes_a_prompt_template(table: Table) -> bool:
    layout = table.layout
    return layout.kind in ("prompted", "chat") and not {"messages", "text"} & layout.columns.keys()


def _refuse_too_many_positions(corpus: Corpus, max_positions: int | None) -> None:
    longest = int(corpus.lengths.argmax())
    if max_positions is not None and corpus.lengths[longest] > max_positions:
        cause = f"has {corpus.lengths[longest]:,} tokens, but the model has only {max_positions:,} positions"
        raise UserError(
            f"{corpus[longest].origin}: {cause}. Lower data.max_length to {max_positions}."
        )
