"""Loads a recipe's data: finds the tables, chooses the template, tokenizes, and splits."""

import hashlib
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
from transformers import PreTrainedTokenizerBase

from safetune.data.corpus import BatchStream, Corpus, Data, TokenizedTables, TrainingSummary
from safetune.data.encode.cache_key import tokenizer_digest
from safetune.data.encode.encoder import Encoder, Encoding
from safetune.data.encode.tokenize import TokenizeRequest, tokenize_tables
from safetune.data.held_out import Withheld, trained_keys, were_trained_on
from safetune.data.images.count import most_images, refuse_to_stream_media
from safetune.data.images.processor import Processor
from safetune.data.mixture import MixedCorpus
from safetune.data.notes import note_on_labels, note_on_packs, notes_on_sources, notes_on_stream
from safetune.data.schemas.labels import are_places, class_numbers, ordered_classes, single_labels
from safetune.data.schemas.schema import Schema
from safetune.data.selection import apply_weights
from safetune.data.sources import Shard, Table, find_shards, find_tables, source_names
from safetune.data.splits import draw_splits, held_out_sizes
from safetune.data.store import Store
from safetune.data.streaming.buffers import first_tables
from safetune.data.streaming.chunks import ChunkEncoder
from safetune.data.streaming.read_ahead import StreamReadAhead
from safetune.data.streaming.stream import RowStream
from safetune.data.templates import DEFAULT_TEMPLATE, install_template, own_template
from safetune.errors import UserError, counted
from safetune.recipe.data import as_sources
from safetune.recipe.objective import RowKind
from safetune.recipe.schema import Recipe
from safetune.recipe.versions import Rules


@dataclass(frozen=True)
class DataRequest:
    """Everything that decides how a recipe's data is read."""

    recipe: Recipe
    tokenizer: PreTrainedTokenizerBase

    # The model.
    vocab_size: int
    max_positions: int | None = None
    stops: Sequence[int] = ()  # the stop tokens of its generation config
    encoder: type[Encoder] = Encoder
    processor: Processor | None = None  # given if it sees images
    # The labels of a classifier that the run starts from. They keep their order if the rows agree.
    head_labels: Sequence[str] = ()
    # The column that splits the training rows among federated clients.
    client_column: str | None = None

    # A stored run, which must read rows as it did when it began.
    rules: Rules = Rules.CURRENT
    trained: TrainingSummary = field(default_factory=TrainingSummary)
    keep_template: bool = False  # `tokenizer` has the run's chat template already
    base_template: str | None = None  # the one that the tokenizer came with
    only_eval: bool = False  # read only the files of `data.eval`, which then are `Data.train` too
    new_files: bool = False  # the run has not read these files before


def load_data(request: DataRequest, progress: bool = False) -> Data:
    """Return the tokenized splits, from the cache if it has them. All ranks may call this at once.

    The chat template that was used, or None, is left on `request.tokenizer`.
    """
    return _DataLoader(request, progress).load()


class _DataLoader:
    """The steps of one `load_data`, and what the earlier ones tell the later."""

    def __init__(self, request: DataRequest, progress: bool) -> None:
        self.request = request
        self.recipe = request.recipe
        self.progress = progress
        self.processor = request.processor
        # A run that began before its kind of model could read images goes on without them.
        # Sampled answers are to text alone.
        first_rules = Rules.CURRENT if self.recipe.objective.has_head else Rules.VERSION_1
        if request.rules < first_rules or self.recipe.objective.samples_answers:
            self.processor = None
        self.notes: list[str] = []
        self.corpora: dict[str, Corpus] = {}
        self.shards_by_source: list[list[Shard]] = []  # if the training rows are streamed
        self.trained = request.trained
        self.labels: Sequence[str] = self.recipe.objective.labels
        if self.recipe.objective.rows is RowKind.UNPAIRED:
            self.labels = ["false", "true"]

    def load(self) -> Data:
        request = self.request
        tables_by_split = self._find_tables()
        tables = []
        for split_tables in tables_by_split.values():
            tables += split_tables
        kinds = {table.layout.kind for table in tables}
        request.encoder.check(self.recipe, kinds)
        if not request.only_eval:
            _refuse_unused_options(request, tables)
        most_media = most_images(tables, self.recipe.data.ignore) if self.processor else 0
        if self.shards_by_source:
            refuse_to_stream_media(kinds, most_media)
        encoding = self._make_encoding(kinds, most_media)

        template = request.tokenizer.chat_template or ""
        raw_parts: list[object] = [tokenizer_digest(request.tokenizer)]
        raw_parts.append(template.removesuffix(DEFAULT_TEMPLATE))
        raw_parts += self._source_weights() + self.recipe.data.shares
        encoder = request.encoder(request.tokenizer, encoding)
        # `train` comes first, since it decides the labels and which prompts are trained on.
        for split, split_tables in tables_by_split.items():
            store = self._tokenize(split, split_tables, encoder)
            self._add_corpora(split, store, split_tables, encoder)
            if split != "test":
                raw_parts.append(store.raw)
        for corpus in self.corpora.values():
            _refuse_too_many_positions(corpus, request.max_positions)
        stream = self._open_stream(encoder, kinds)
        train = self._finish_training_rows()

        return Data(
            train=train,
            eval=self.corpora.get("eval"),
            test=self.corpora.get("test"),
            fingerprint=self._fingerprint(),
            notes=self.notes,
            kinds=kinds,
            templated=bool(template and kinds & {"chat", "prompted"}),
            raw=hashlib.sha256(repr(raw_parts).encode()).hexdigest(),
            rules=request.rules,
            labels=self.labels,
            most_media=most_media,
            stream=stream,
            trained=self.trained,
            answer_room=self.recipe.objective.answer_room,
        )

    def _find_tables(self) -> dict[str, list[Table]]:
        """Return the tables of each split that names files, with `train` first."""
        data = self.recipe.data
        schema = Schema(
            self.recipe.objective.kind,
            self.request.rules,
            sees_media=bool(self.processor),
            new_files=self.request.new_files,
        )
        wanted = {"eval": data.eval}
        if not self.request.only_eval:
            wanted["test"] = data.test
        tables_by_split = {}
        held_out: list[Table] = []
        for split, named in wanted.items():
            if named is not None and not isinstance(named, float):
                tables_by_split[split] = find_tables(named, f"data.{split}", data, schema)
                held_out += tables_by_split[split]
        if self.request.only_eval:
            self._add_notes_of(held_out)
            return tables_by_split

        held_out_files = [table.path for table in held_out]
        if data.streaming:
            self.shards_by_source = find_shards(data, schema, held_out_files)
            train = first_tables(self.shards_by_source, data)
        else:
            train = find_tables(data.train, "data.train", data, schema, held_out_files)
        self._add_notes_of(train + held_out)
        if self.request.rules is Rules.CURRENT:
            train = self._without_copies_of(held_out, train)
        if data.max_rows:
            train = [table.cut_to(data.max_rows) for table in train]
        return {"train": train} | tables_by_split

    def _add_notes_of(self, tables: list[Table]) -> None:
        for table in tables:
            self.notes += table.notes

    def _without_copies_of(self, held_out: list[Table], train: list[Table]) -> list[Table]:
        """Leave out the training tables that have a held-out table's content, unless all do."""
        versions = {table.version for table in held_out}
        copies = [table.name for table in train if table.version in versions]
        if not copies or len(copies) == len(train):
            return train
        self.notes.append(f"data.train: {', '.join(copies)} is left out, since it is held out.")
        return [table for table in train if table.version not in versions]

    def _make_encoding(self, kinds: set[str], most_media: int) -> Encoding:
        """Choose the chat template, and return the encoder's settings for these layout `kinds`."""
        request = self.request
        is_causal_sft_on_text = (
            request.encoder is Encoder and not most_media and "tokens" not in kinds
        )
        if self.recipe.data.supervise != "answers" and not is_causal_sft_on_text:
            raise UserError(
                "data.supervise: prompts are learnt only in a causal model's sft on text. "
                "Set it to answers."
            )
        base_template = request.base_template or own_template(request.tokenizer)
        self._choose_template(kinds, most_media)
        return Encoding(
            recipe=self.recipe,
            rules=request.rules,
            stops=tuple(request.stops),
            max_positions=request.max_positions,
            base_template=base_template,
            processor=self.processor if most_media else None,
        )

    def _choose_template(self, kinds: set[str], most_media: int) -> None:
        """Give the tokenizer the chat template that these layout `kinds` need, or none."""
        tokenizer = self.request.tokenizer
        keep = self.request.keep_template
        if self.processor and most_media:
            self.processor.install_template(tokenizer, keep)
            kinds = kinds | {"chat"}
        elif self.processor and self.request.rules is Rules.CURRENT and not keep:
            tokenizer.chat_template = self.processor.template_file or tokenizer.chat_template
        lacks_a_needed_template = "chat" in kinds and not tokenizer.chat_template
        if not keep or lacks_a_needed_template:
            install_template(tokenizer, self.recipe, kinds)
        if self.recipe.objective.has_head and not keep and not kinds & {"chat", "prompted"}:
            tokenizer.chat_template = None  # A text is later scored as these rows were.

    def _vocab_size(self) -> int:
        """The embeddings grow to hold the new tokens."""
        new_ids = self.request.tokenizer.convert_tokens_to_ids(self.recipe.model.new_tokens)
        return max(self.request.vocab_size, max(new_ids, default=-1) + 1)

    def _tokenize(self, split: str, tables: list[Table], encoder: Encoder) -> Store:
        request = self.request
        is_train = split == "train"
        tokenize_request = TokenizeRequest(
            key=f"data.{split}",
            tables=tables,
            vocab_size=self._vocab_size(),
            encoder=request.encoder,
            encoding=encoder.encoding,
            group_by=self.recipe.data.group_by if is_train else None,
            client_column=request.client_column if is_train else None,
        )
        store = tokenize_tables(tokenize_request, request.tokenizer, self.progress)
        self.notes += store.notes
        return store

    def _add_corpora(self, split: str, store: Store, tables: list[Table], encoder: Encoder) -> None:
        """Add the corpus of `split`, and with `train` those of the fractions drawn from it."""
        key = f"data.{split}"
        row_labels = store.labels
        if self.request.rules is Rules.CURRENT:
            row_labels = single_labels(store.labels, self.labels, key)
        if not self.labels:
            self.labels = ordered_classes(row_labels, self.request.head_labels)

        if split == "train":
            rows_by_split = draw_splits(store.rows, self.recipe, self.request.rules)
            rows_by_split["train"] = self._training_rows(store, tables, rows_by_split["train"])
            self.trained = self._summarize(store, tables, rows_by_split["train"], row_labels)
        else:
            rows_by_split = {split: np.arange(len(store.rows))}

        classes = class_numbers(row_labels, self.labels, key, self.trained.labels_by_place)
        tokenized = TokenizedTables(store, tables, encoder, classes)
        for name, rows in rows_by_split.items():
            if name == "train":
                by_client = self.request.client_column is not None
                self.corpora[name] = Corpus(tokenized, rows, by_client=by_client)
            else:
                self.corpora[name] = self._evaluation_corpus(f"data.{name}", tokenized, rows)
                self.corpora[name].source_names = source_names(getattr(self.recipe.data, split))

    def _open_stream(self, encoder: Encoder, kinds: set[str]) -> BatchStream | None:
        """Return the stream of training rows, if there is one. It skips what is held out."""
        if not self.shards_by_source:
            return None
        data = self.recipe.data
        held_out = [rows.records for name, rows in self.corpora.items() if name != "train"]
        withheld = Withheld(held_out, self.corpora["train"].records, by_group=bool(data.group_by))

        def classes_of(row_labels: list[str]) -> list[int]:
            names = single_labels(row_labels, self.labels, "data.train")
            return class_numbers(names, self.labels, "data.train", self.trained.labels_by_place)

        # A call changes a tokenizer's settings, so the stream's thread needs its own.
        own_encoder = self.request.encoder(deepcopy(encoder.tokenizer), encoder.encoding)
        encode = ChunkEncoder(own_encoder, self._vocab_size(), kinds, withheld, classes_of)
        return StreamReadAhead(RowStream(self.recipe, self.shards_by_source, encode))

    def _source_weights(self) -> list[float]:
        return [source.weight for source in as_sources(self.recipe.data.train)]

    def _training_rows(self, store: Store, tables: list[Table], rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` that are not too long, each as often as its weight says."""
        rows = rows[store.rows["length"][rows] > 0]
        if len(rows) == 0:
            raise UserError(
                "data.train: every row that is not held out is too long. Raise data.max_length."
            )
        source_of_table = np.array([table.source for table in tables])
        sources = source_of_table[store.rows["table"][rows]]
        for index, source in enumerate(as_sources(self.recipe.data.train)):
            if source.share and index not in sources:
                raise UserError(
                    f"data.train: {source.path} has a share, but each of its rows is held out or "
                    "too long. Remove it, hold out fewer rows, or raise data.max_length."
                )
        return apply_weights(rows, sources, self._source_weights(), self.recipe.train.seed)

    def _summarize(
        self, store: Store, tables: list[Table], rows: np.ndarray, row_labels: list[str]
    ) -> TrainingSummary:
        """Return what later commands must know of the training `rows`, which index the store."""
        roles: set[str] = set()
        for table in tables:
            roles.update(table.layout.columns)
        prompts = trained_keys(store.rows[rows])
        if self.request.rules < Rules.CURRENT:
            return TrainingSummary(sorted(roles), prompts=prompts)
        return TrainingSummary(
            roles=sorted(roles),
            labels_by_place=are_places(row_labels, self.labels),
            has_reasoning=store.has_reasoning,
            prompts=prompts,
        )

    def _evaluation_corpus(self, key: str, tokenized: TokenizedTables, rows: np.ndarray) -> Corpus:
        """Return those of `rows` that can be measured, with the counts of the others."""
        store = tokenized.store
        measured = rows[store.rows["length"][rows] > 0]
        if len(measured) == 0:
            raise UserError(
                f"{key}: every row that is held out is too long. Raise data.max_length."
            )
        left_out = {"too long": len(rows) - len(measured)}
        # A fraction has no bad rows, since it is drawn from the rows that could be read.
        if len(rows) == len(store.rows):
            left_out["bad"] = store.skipped

        is_trained_on = np.zeros(len(measured), bool)
        if self.trained.prompts is not None:
            is_trained_on = were_trained_on(store.rows, self.trained.prompts)[measured]
        trained_on = int(is_trained_on.sum())
        began_with_these_rows = self.request.rules < Rules.CURRENT and not self.request.new_files
        if trained_on == len(measured):
            # Leaving all out would leave nothing, and people do measure their training rows.
            self.notes.append(
                f"{key}: all its prompts are in data.train, so its scores show what is learnt by "
                "heart."
            )
        elif trained_on and began_with_these_rows:
            self.notes.append(
                f"{key}: measured as when this run began, although data.train has the same "
                f"prompt: {counted(trained_on, 'row')}."
            )
        elif trained_on:
            self.notes.append(
                f"{key}: left out, since data.train has the same prompt: "
                f"{counted(trained_on, 'row')}."
            )
            measured = measured[~is_trained_on]
            left_out["trained on"] = trained_on
            trained_on = 0

        corpus = Corpus(tokenized, measured)
        corpus.left_out = {reason: count for reason, count in left_out.items() if count}
        corpus.trained_on = trained_on
        return corpus

    def _finish_training_rows(self) -> Corpus:
        """Count the labels, mix and pack the rows, and return the corpus that is `Data.train`."""
        data = self.recipe.data
        train = self.corpora["eval" if self.request.only_eval else "train"]
        if self.labels and not self.request.only_eval:
            self.notes.append(note_on_labels(train, self.labels))
        capacity = None
        if data.packing:
            capacity = min(data.max_length, self.request.max_positions or data.max_length)

        items = train
        if data.shares and not self.request.only_eval:
            items = MixedCorpus(train, self.recipe, capacity)
        elif capacity:
            items = train.packed(capacity)
        if items is not train:
            self.corpora["train"] = items
        if capacity and not self.shards_by_source:
            self.notes.append(note_on_packs(len(train), items, capacity))
        if self.shards_by_source:
            self.notes += notes_on_stream(self.recipe, train)
        elif not self.request.only_eval:
            self.notes += notes_on_sources(self.recipe, train, len(items))
        return items

    def _fingerprint(self) -> str:
        digest = hashlib.sha256()
        for split in ("train", "eval"):
            if split in self.corpora:
                digest.update(self.corpora[split].content_hash())
        # Of a stream, `train` has only the first rows. Resuming also checks those at its place.
        for shards in self.shards_by_source:
            digest.update(repr([shard.size for shard in shards]).encode())
        return digest.hexdigest()


def _refuse_unused_options(request: DataRequest, tables: list[Table]) -> None:
    data = request.recipe.data
    if data.packing and request.client_column:
        raise UserError(
            f"data.packing: a pack would mix rows that are split by {request.client_column}. "
            "Set it to false."
        )
    if not held_out_sizes(data):
        cause = "nothing is held out. Set data.eval to a fraction such as 0.05, or remove it."
        if data.group_by:
            raise UserError(f"data.group_by: {cause}")
        if data.split_seed is not None:
            raise UserError(f"data.split_seed: {cause}")
    if data.prompt_template and not any(table.layout.takes_a_prompt_template for table in tables):
        raise UserError(
            "data.prompt_template: the data has no prompt and completion rows to apply it to. "
            "Remove it."
        )


def _refuse_too_many_positions(corpus: Corpus, max_positions: int | None) -> None:
    longest = int(corpus.lengths.argmax())
    length = corpus.lengths[longest]
    if max_positions is not None and length > max_positions:
        raise UserError(
            f"{corpus[longest].origin}: has {length:,} tokens, but the model has only "
            f"{max_positions:,} positions. Lower data.max_length to {max_positions}."
        )
