"""From a batch of a table's rows to what the store keeps of them.

A batch needs nothing from any other, so batches can be encoded on different cores.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from safetune.data import rows
from safetune.data.encode.drafts import DraftSample
from safetune.data.encode.encoder import Encoder
from safetune.data.encode.lengths import LengthRule, Sides, longest_side
from safetune.data.encode.prompts import values_for_rewards
from safetune.data.encode.tally import Event, Tally
from safetune.data.held_out import prompt_hashes
from safetune.data.images.media import pack_media
from safetune.data.images.tokens import ExpandedSequence, UnexpandedSequence, expand_samples
from safetune.data.rows import BadRow, Row, as_text, refuse_surrogates
from safetune.data.sample import Tokens
from safetune.data.schemas.columns import ColumnCheck, ColumnTally
from safetune.data.schemas.reader import RecordReader, ignored_keys
from safetune.data.schemas.record import RowRecord
from safetune.data.sources import Table
from safetune.data.store import StoredRow, hash64, stored_row
from safetune.data.templates import DEFAULT_TEMPLATE
from safetune.errors import UserError
from safetune.recipe.objective import RowKind
from safetune.recipe.versions import Rules


class IndexedRow(NamedTuple):
    """A row, and its place among the rows of all the tables that are tokenized together."""

    place: int
    row: Row


class RowKeys(NamedTuple):
    """What the store keeps to tell where a sample came from, and which others it stays with."""

    number: int  # of its row, in its table
    group: int  # the samples of one group are held out together
    client: int  # of federated training
    place: int  # among the rows of all the tables, from 0


@dataclass(frozen=True)
class TableEncoder:
    """Encodes batches of one table's rows."""

    table: Table
    encoder: Encoder
    vocab_size: int
    group_by: str | None
    client_column: str | None

    def __call__(self, batch: Sequence[IndexedRow]) -> "EncodedBatch":
        """Returns the batch's samples. A bad row is refused or counted, as `data.bad_rows` says."""
        return _BatchEncoder(self).encode(batch)


@dataclass
class EncodedBatch:
    """The samples of a batch in the order of its rows, and what there is to tell of them."""

    columns: ColumnTally
    samples: list[tuple[StoredRow, RowKeys]] = field(default_factory=list)
    raw: list[bytes] = field(default_factory=list)  # what the rows said before they were tokenized
    tally: Tally = field(default_factory=Tally)


@dataclass(slots=True)
class _Pending:
    """A sample on its way from a row to the store. Each step fills in more of it."""

    record: RowRecord
    keys: RowKeys
    draft: DraftSample
    values: bytes = b""  # for rewards
    sides: Sides = field(default_factory=list)
    expanded: list[ExpandedSequence] = field(default_factory=list)  # in data with images
    problem: BadRow | None = None


class _BatchEncoder:
    """The steps that one batch goes through."""

    def __init__(self, settings: TableEncoder) -> None:
        self.settings = settings
        self.table = settings.table
        self.encoder = settings.encoder
        self.encoding = self.encoder.encoding
        self.rules = self.encoding.rules
        data = self.encoding.recipe.data
        objective = self.encoding.recipe.objective

        template = self.encoder.tokenizer.chat_template or ""
        ignore = ignored_keys(data, self.rules, template.endswith(DEFAULT_TEMPLATE))
        self.reader = RecordReader(
            data,
            objective.kind,
            ignore,
            sees_media=bool(self.encoding.processor),
            labels=objective.labels,
        )
        self.samples_answers = objective.samples_answers
        key_columns = [name for name in (data.group_by, settings.client_column) if name]
        self.columns = ColumnCheck(
            self.table.layout,
            self.table.names,
            data,
            key_columns,
            for_inference=self.samples_answers,
        )
        self.result = EncodedBatch(self.columns.tally)
        self.tally = self.result.tally
        self.length_rule = LengthRule(self.encoder, self.tally)

    def encode(self, batch: Sequence[IndexedRow]) -> EncodedBatch:
        samples: list[_Pending] = []
        for place, row in batch:
            try:
                samples += self._draft(place, row)
            except BadRow as problem:
                self._refuse_or_skip(row.number, problem)

        self._tokenize(samples)
        self._expand_media(samples)
        for sample in samples:
            try:
                self._check(sample)
            except BadRow as problem:
                self._refuse_or_skip(sample.keys.number, problem)
                continue
            self.result.samples += [(stored, sample.keys) for stored in self._kept_parts(sample)]

        self.tally.unused = dict(self.encoder.chats.unused_keys)
        if not self.samples_answers:  # else every column goes to the rewards
            self.tally.unused = self.columns.tally.unused | self.tally.unused
        return self.result

    def _draft(self, place: int, row: Row) -> list[_Pending]:
        """Reads a row, and returns its samples as text."""
        if row.problem:
            raise BadRow(row.problem)
        refuse_surrogates("".join(row.values), "the name of a column")
        layout, used_values = self.columns.read(row.values)
        if self.rules is Rules.FORMAT_1:
            layout = self.table.layout
        record = self.reader.read(row.values, layout, self.table.path)
        events: set[Event] = set()
        drafts = self.encoder.drafts(record, events)
        keys = self._keys(place, row)

        # Older runs hashed the values without the names of their columns.
        raw = used_values if self.rules is Rules.CURRENT else list(used_values.values())
        self.result.raw.append(repr(raw).encode() + drafts[0].media_hash)
        if layout.is_document and not drafts[0].sides[0].text.strip():
            events = {Event.BLANK}
            drafts = []
        for event in events:
            self.tally.count(event, self._origin(row.number))
        self.tally.has_reasoning |= record.has_reasoning
        values = b""
        if self.samples_answers:
            values = values_for_rewards(record, row.values, layout)
            self.result.raw.append(values)
            self.tally.has_reasoning = True  # the model is free to reason, now and in `generate`
        return [_Pending(record, keys, draft, values) for draft in drafts]

    def _keys(self, place: int, row: Row) -> RowKeys:
        # By default a row is its own group, which keeps the pieces of a long text together.
        group = place
        if self.settings.group_by:
            group = _hash_of_cell(row, self.settings.group_by)
        client = 0
        if self.settings.client_column:
            client = _hash_of_cell(row, self.settings.client_column)
        return RowKeys(row.number, group, client, place - 1)

    def _tokenize(self, samples: list[_Pending]) -> None:
        """Tokenizes the sides of all the samples at once."""
        drafts = []
        for sample in samples:
            drafts += sample.draft.sides
        encoded = iter(self.encoder.encode(drafts))
        for sample in samples:
            sample.sides = [next(encoded) for _ in sample.draft.sides]

    def _expand_media(self, samples: list[_Pending]) -> None:
        """Gives chats the processor's tokens, in data with images."""
        if self.encoding.processor is None:
            return
        sequences = [self._unexpanded(sample) for sample in samples]
        results = expand_samples(self.encoding.processor, sequences)
        for sample, expanded in zip(samples, results, strict=True):
            if isinstance(expanded, BadRow):
                sample.problem = expanded
            elif expanded:
                sample.expanded = expanded
                sample.sides = [sequence.tokens for sequence in expanded]

    def _unexpanded(self, sample: _Pending) -> list[UnexpandedSequence]:
        is_scored = not self.encoder.writes_answers
        return [
            UnexpandedSequence(draft.text, tokens, draft.media, is_scored)
            for draft, tokens in zip(sample.draft.sides, sample.sides, strict=True)
            if draft.media
        ]

    def _check(self, sample: _Pending) -> None:
        """Raises `BadRow` for a sample whose tokens cannot be trained on."""
        if sample.problem:
            raise sample.problem
        vocab_size = self.settings.vocab_size
        for draft, (ids, labels) in zip(sample.draft.sides, sample.sides, strict=True):
            highest = max(max(ids, default=0), max(labels, default=0))
            if highest >= vocab_size:
                prefix = ""
                if draft.tokens:
                    role = "input_ids" if highest in ids else "labels"
                    prefix = f"field {self.table.layout.columns.get(role, role)}: "
                raise BadRow(
                    f"{prefix}has token id {highest}, but the model's ids end at "
                    f"{vocab_size - 1}. Use the model's own tokenizer"
                )
            self.encoder.refuse_lossy(draft, labels)

    def _kept_parts(self, sample: _Pending) -> list[StoredRow]:
        """Returns what is kept of a sample: itself, its beginning, its pieces or nothing."""
        draft = sample.draft
        origin = self._origin(sample.keys.number)
        media_hash = draft.media_hash
        if sample.expanded:
            media_hash = b"".join(sample.expanded[0].digests)
        is_classified = self.encoding.recipe.objective.rows is RowKind.CLASSES
        hashes = prompt_hashes(sample.record, media_hash, whole=is_classified)

        is_too_long = longest_side(sample.sides) > self.encoding.max_length
        if is_too_long and self.table.layout.is_document:
            pieces = self.length_rule.split_document(sample.sides[0].ids, origin)
            return [stored_row([piece], draft.label, hashes) for piece in pieces]

        sides = self.length_rule.fit(sample.sides, sample.expanded, origin)
        if sides is None and self.rules is Rules.CURRENT:
            # It is stored with no tokens, so that it is drawn into a split like any other row, and
            # then counted as left out.
            return [stored_row([Tokens([], [])], draft.label, hashes)]
        if sides is None:
            return []
        if not sample.expanded:
            return [
                stored_row(sides, draft.label, hashes, draft.media, draft.media_hash, sample.values)
            ]

        expanded = sample.expanded
        # Older runs left out the images after the last answer, even of a row that was not cut.
        if is_too_long or self.rules < Rules.CURRENT:
            expanded = [sequence.truncated(self.encoding.max_length) for sequence in expanded]
        media = [sequence.stored() for sequence in expanded]
        kept_hash = "".join(side.digest for side in media).encode()
        self.result.raw.append(kept_hash)
        return [stored_row(sides, draft.label, hashes, pack_media(media), kept_hash)]

    def _refuse_or_skip(self, number: int, problem: BadRow) -> None:
        if self.encoder.data.bad_rows == "refuse":
            raise UserError(
                f"{self.table.path} {self.table.unit} {number}: {problem}, "
                "or set data.bad_rows: skip."
            ) from None
        self.tally.count(Event.SKIPPED, f"{self._origin(number)}: {problem}")

    def _origin(self, number: int) -> str:
        return f"{self.table.name} {self.table.unit} {number}"


def _hash_of_cell(row: Row, column: str) -> int:
    value = rows.field(row.values, column)
    if isinstance(value, bool):
        value = str(value)
    return hash64(as_text(value, column).strip().encode())
