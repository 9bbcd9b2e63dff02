"""From a batch of a table's rows to what the store keeps of them. It needs nothing from other batches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat

from safetune.data.encode.encoder import DraftSample, Encoder
from safetune.data.held_out import prompt_hashes
from safetune.data.images.media import pack_media
from safetune.data.images.tokens import Expanded, expand_rows
from safetune.data.rows import BadRow, Row, as_text, refuse_surrogates
from safetune.data.rows import field as field_of
from safetune.data.sample import IGNORE, Tokens
from safetune.data.schemas.columns import ColumnCheck, ColumnTally
from safetune.data.schemas.reader import RecordReader, ignored_keys
from safetune.data.schemas.record import RowRecord
from safetune.data.sources import Table
from safetune.data.store import StoredRow, hash64, stored_row
from safetune.data.templates import DEFAULT_TEMPLATE
from safetune.errors import UserError
from safetune.recipe.versions import Rules


@dataclass
class Tally:
    """What there is to tell of some rows."""

    events: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)  # where each event was first met
    unused: dict[str, None] = field(default_factory=dict)  # columns, and keys of messages
    samples: int = 0
    supervised: int = 0  # tokens
    lost: int = 0  # of those, by truncation
    longest: int = 0  # of the samples that are too long

    def add(self, other: "Tally") -> None:
        self.events += other.events
        self.first = other.first | self.first
        self.unused |= other.unused
        self.samples += other.samples
        self.supervised += other.supervised
        self.lost += other.lost
        self.longest = max(self.longest, other.longest)


@dataclass
class EncodedBatch:
    rows: list[tuple[StoredRow, tuple[int, int, int]]] = field(
        default_factory=list
    )  # with number, group and client
    raw: list[bytes] = field(default_factory=list)  # what the rows said before they were tokenized
    tally: Tally = field(default_factory=Tally)
    columns: ColumnTally = field(default_factory=ColumnTally)


@dataclass(frozen=True)
class TableEncoder:
    table: Table
    encoder: Encoder
    vocab_size: int
    group_by: str | None
    client_column: str | None

    def __call__(self, rows: Sequence[tuple[int, Row]]) -> EncodedBatch:
        """Each row comes with its place among those of all tables."""
        done, encoding = EncodedBatch(), self.encoder.encoding
        drafted = self._drafted(rows, done)
        encoded = iter(
            self.encoder.encode([side for _, sample, _ in drafted for side in sample.sides])
        )
        sequences = [
            [(side.shown, side.text, next(encoded)) for side in sample.sides]
            for _, sample, _ in drafted
        ]
        expanded = expand_rows(encoding.processor, sequences) if encoding.processor else repeat([])
        for (record, sample, keys), sides, with_media in zip(
            drafted, sequences, expanded, strict=False
        ):
            try:
                if isinstance(with_media, BadRow):
                    raise with_media
                tokens = [(side.ids, side.labels) for side in with_media] or [
                    tokens for _, _, tokens in sides
                ]
                self._check(sample, tokens)
            except BadRow as problem:
                self._bad_row(done.tally, keys[0], problem)
                continue
            done.rows += [
                (row, keys)
                for row in self._stored(record, sample, tokens, with_media, keys[0], done)
            ]
        done.tally.unused = done.columns.unused | self.encoder.unused_keys
        return done

    def _drafted(
        self, rows: Sequence[tuple[int, Row]], done: EncodedBatch
    ) -> list[tuple[RowRecord, DraftSample, tuple[int, int, int]]]:
        table, encoding = self.table, self.encoder.encoding
        data, objective = encoding.recipe.data, encoding.recipe.objective
        is_default = (self.encoder.tokenizer.chat_template or "").endswith(DEFAULT_TEMPLATE)
        ignore = ignored_keys(data, encoding.rules, is_default)
        reader = RecordReader(
            data, objective.kind, ignore, bool(encoding.processor), labels=objective.labels
        )
        columns = ColumnCheck(
            table.layout,
            table.names,
            data,
            filter(None, (data.group_by, self.client_column)),
            False,
        )
        done.columns = columns.tally
        drafted = []
        for place, row in rows:
            events: set[str] = set()
            try:
                if row.problem:
                    raise BadRow(row.problem)
                refuse_surrogates("".join(row.values), "the name of a column")
                layout, used = columns.read(row.values)
                if encoding.rules is Rules.FORMAT_1:
                    layout = table.layout
                record = reader.read(row.values, layout, table.path)
                samples = self.encoder.drafts(record, events)
                # Without `group_by` a row is its own group, which keeps the pieces of a long text together.
                group = _hashed(row, self.group_by) if self.group_by else place
                client = _hashed(row, self.client_column) if self.client_column else 0
            except BadRow as problem:
                self._bad_row(done.tally, row.number, problem)
                continue
            said = used if encoding.rules is Rules.CURRENT else list(used.values())
            done.raw.append(repr(said).encode() + samples[0].media_hash)
            if layout.is_document and not samples[0].sides[0].text.strip():
                events = {"blank"}
                samples = []
            if record.has_reasoning:
                events.add("reasoning")
            for event in events:
                self._count(done.tally, event, row.number)
            drafted += [(record, sample, (row.number, group, client)) for sample in samples]
        return drafted

    def _check(self, sample: DraftSample, sides: list[Tokens]) -> None:
        for draft, (ids, labels) in zip(sample.sides, sides, strict=True):
            highest = max(max(ids, default=0), max(labels, default=0))
            if highest >= self.vocab_size:
                role = "input_ids" if highest in ids else "labels"
                name = (
                    f"field {self.table.layout.columns.get(role, role)}: " if draft.tokens else ""
                )
                cause = f"has token id {highest}, but the model's ids end at {self.vocab_size - 1}"
                raise BadRow(f"{name}{cause}. Use the model's own tokenizer")
            self.encoder.refuse_lossy(draft, labels)

    def _stored(
        self,
        record: RowRecord,
        sample: DraftSample,
        sides: list[Tokens],
        with_media: list[Expanded],
        number: int,
        done: EncodedBatch,
    ) -> list[StoredRow]:
        encoding = self.encoder.encoding
        shown = b"".join(with_media[0].hashes) if with_media else sample.media_hash
        prompts = prompt_hashes(record, shown, whole=encoding.recipe.objective.kind == "classify")
        kept = self._fitting(sides, with_media, number, done.tally)
        if (
            not kept and encoding.rules is Rules.CURRENT
        ):  # so that it is drawn like any other, and then counted
            return [stored_row([([], [])], sample.label, prompts)]
        media, media_hash = sample.media, sample.media_hash
        if kept and with_media:
            stored = [side.truncated(encoding.max_length).stored() for side in with_media]
            media = pack_media(stored)
            media_hash = "".join(side.digest for side in stored).encode()
            done.raw.append(media_hash)
        return [stored_row(each, sample.label, prompts, media, media_hash) for each in kept]

    def _fitting(
        self, sides: list[Tokens], with_media: list[Expanded], number: int, tally: Tally
    ) -> list[list[Tokens]]:
        """What is kept of a sample: itself, its beginning, its pieces or nothing. The sides of a pair fare alike."""
        encoder, limit = self.encoder, self.encoder.encoding.max_length
        length = max(len(ids) for ids, _ in sides)
        tally.samples += 1
        if self.table.layout.is_document and length > limit:
            self._count(tally, "split", number)
            tally.supervised += length - 1
            return [[piece] for piece in _split(sides[0][0], encoder.start[:1], limit)]

        identical = sides[1:] == sides[:1]
        supervised = self._supervised(sides)
        tally.supervised += sum(supervised)
        if length > limit:
            cut = [side.truncated(limit) for side in with_media]
            sides = [(side.ids, side.labels) for side in cut] or [
                encoder.truncated(side, limit) for side in sides
            ]
            lost = sum(supervised) - sum(self._supervised(sides))
            # What follows the last answer, such as the template's line break, teaches nothing.
            is_whole = not (lost or encoder.has_source or encoder.data.too_long == "drop")
            if encoder.encoding.truncates:
                self._count(tally, "truncated", number)
                tally.lost += lost
            elif not is_whole:
                self._count(tally, "dropped", number)
            tally.longest = max(tally.longest, length)
            if not (encoder.encoding.truncates or is_whole):
                return []
            supervised = self._supervised(sides)
        if encoder.has_source:
            supervised = supervised[:1]
            if encoder.tokenizer.unk_token_id in sides[1][0]:
                self._count(tally, "unknown", number)
        if not all(supervised):
            self._count(tally, "unsupervised", number)
            return []
        if sides[1:] == sides[:1]:
            self._count(tally, "identical" if identical else "cut alike", number)
        return [sides]

    def _supervised(self, sides: list[Tokens]) -> list[int]:
        predicted = [labels[self.encoder.label_shift :] for _, labels in sides]
        return [len(labels) - labels.count(IGNORE) for labels in predicted]

    def _bad_row(self, tally: Tally, number: int, problem: BadRow) -> None:
        if self.encoder.data.bad_rows == "refuse":
            where = f"{self.table.path} {self.table.unit} {number}"
            raise UserError(f"{where}: {problem}, or set data.bad_rows: skip.") from None
        self._count(tally, "skipped", number, f": {problem}")

    def _count(self, tally: Tally, event: str, number: int, detail: str = "") -> None:
        tally.events[event] += 1
        if event not in tally.first:
            tally.first[event] = f"{self.table.name} {self.table.unit} {number}{detail}"


def _hashed(row: Row, column: str) -> int:
    value = field_of(row.values, column)
    return hash64(
        as_text(str(value) if isinstance(value, bool) else value, column).strip().encode()
    )


def _split(ids: list[int], start: list[int], limit: int) -> list[Tokens]:
    """Later pieces open with the start token, or else the token before, so each token is predicted once."""
    pieces = [(ids[:limit], ids[:limit])]
    for at in range(limit, len(ids), limit - 1):
        piece = ids[at : at + limit - 1]
        pieces.append(((start or [ids[at - 1]]) + piece, [IGNORE, *piece]))
    return pieces
