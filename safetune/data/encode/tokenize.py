"""Tokenizes whole tables into a cached store, and refuses data of which too much would be lost."""

import hashlib
import itertools
import json
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from safetune.cluster.progress import progress_bar
from safetune.data.encode.batch import EncodedBatch, IndexedRow, TableEncoder
from safetune.data.encode.cache_key import code_digests, tokenizer_digest
from safetune.data.encode.cores import map_in_order, usable_cores
from safetune.data.encode.encoder import Encoder, Encoding
from safetune.data.encode.tally import Event, Tally
from safetune.data.rows import how_to_ignore, plain_name
from safetune.data.schemas.columns import USE_KTO, ColumnTally
from safetune.data.schemas.labels import MOST_LABELS
from safetune.data.sources import Table
from safetune.data.store import Store, StoreWriter, cached_store
from safetune.errors import UserError, did_you_mean
from safetune.recipe.versions import Rules

# A batch ends at so many rows, or once it has over so many characters.
BATCH_ROWS = 256
MEDIA_BATCH_ROWS = 64
BATCH_CHARS = 2**18
# With `data.too_long: auto`, at most this share of the training rows may be too long.
MOST_DROPPED_SHARE = 0.05

# The keys of `data` that change what a store holds. The others only choose among its rows.
KEYS_THAT_DECIDE_TOKENS = {
    "bad_rows",
    "fetch_urls",
    "ignore",
    "image_folder",
    "lossy_answers",
    "max_images",
    "max_length",
    "max_pixels",
    "prompt_template",
    "special_tokens",
    "supervise",
    "template",
    "text_rows",
    "too_long",
}


@dataclass(frozen=True)
class TokenizeRequest:
    """All that decides what a store holds, besides the tokenizer."""

    key: str  # `data.train`, `data.eval` or `data.test`
    tables: list[Table]
    vocab_size: int
    encoder: type[Encoder]
    encoding: Encoding
    group_by: str | None = None
    client_column: str | None = None


def tokenize_tables(
    request: TokenizeRequest, tokenizer: PreTrainedTokenizerBase, progress: bool
) -> Store:
    """Returns the store of the request's rows. They are tokenized only if the cache lacks them."""
    write = partial(_write_store, request, tokenizer, progress)
    return cached_store(_cache_key(request, tokenizer), write)


def _cache_key(request: TokenizeRequest, tokenizer: PreTrainedTokenizerBase) -> str:
    encoding = request.encoding
    recipe = encoding.recipe
    tables = [
        [str(Path(table.path).absolute()), table.version, table.encoding, table.layout]
        for table in request.tables
    ]
    parts = [
        tables,
        recipe.data.model_dump(include=KEYS_THAT_DECIDE_TOKENS),
        [request.key, request.vocab_size, request.group_by, request.client_column],
        [recipe.objective.kind, recipe.objective.labels, recipe.model.new_tokens],
        [encoding.rules, encoding.stops, encoding.max_length, encoding.base_template],
        encoding.answer_room,
        [tokenizer_digest(tokenizer), tokenizer.chat_template],
        [request.encoder.__name__, code_digests(request.encoder)],
    ]
    if encoding.processor:
        parts.append(encoding.processor.settings)
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def _write_store(
    request: TokenizeRequest,
    tokenizer: PreTrainedTokenizerBase,
    progress: bool,
    writer: StoreWriter,
) -> list[str]:
    """Tokenizes every row into the writer. Returns the notes for the user."""
    encoder = request.encoder(tokenizer, request.encoding)
    tally = Tally()
    places = itertools.count(1)
    with progress_bar(f"Tokenizing {request.key}", "rows", is_shown=progress) as bar:
        for table_index, table in enumerate(request.tables):
            _check_key_columns(request, table)
            columns = ColumnTally()
            with closing(_encoded_batches(request, table, encoder, places)) as batches:
                for batch in batches:
                    writer.add_all(batch.samples, table_index)
                    writer.raw.update(b"".join(batch.raw))
                    tally.add(batch.tally)
                    columns.add(batch.columns)
                    _check_label_count(request.key, len(writer.labels))
                    bar.update(len(batch.samples))
            _refuse_a_column_of_verdicts(table, columns)

    writer.skipped = tally.events[Event.SKIPPED]
    writer.has_reasoning = tally.has_reasoning
    _refuse_too_great_a_loss(request, tally, is_empty=not writer.tokens)
    return [f"{request.key}: {note}." for note in tally.notes(request.encoding.max_length)]


def _encoded_batches(
    request: TokenizeRequest, table: Table, encoder: Encoder, places: Iterator[int]
) -> Generator[EncodedBatch, None, None]:
    """Encode a table's rows in order, on several cores. `places` gives each row its index."""
    workers = usable_cores()
    most_rows = BATCH_ROWS
    if request.encoding.processor:
        # A processor runs on torch's threads, which a forked process lacks. `expand_samples` uses
        # the cores through threads instead.
        workers = 1
        most_rows = MEDIA_BATCH_ROWS
    work = TableEncoder(table, encoder, request.vocab_size, request.group_by, request.client_column)
    indexed_rows = map(IndexedRow, places, table.read())
    return map_in_order(work, _batched(indexed_rows, most_rows), workers)


def _batched(rows: Iterable[IndexedRow], most_rows: int) -> Iterator[list[IndexedRow]]:
    batch = []
    characters = 0
    for indexed in rows:
        batch.append(indexed)
        characters += len(repr(indexed.row.values))
        if len(batch) >= most_rows or characters > BATCH_CHARS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def _check_key_columns(request: TokenizeRequest, table: Table) -> None:
    present = {plain_name(name) for name in table.names}
    for column in (request.group_by, request.client_column):
        if column and plain_name(column) not in present:
            raise UserError(
                f"{table.path}: has no column {column} to group its rows by. "
                f"Name one of: {', '.join(table.names[:20])}.{did_you_mean(column, table.names)}"
            )


def _check_label_count(key: str, count: int) -> None:
    if count > MOST_LABELS:
        raise UserError(
            f"{key}: has over {MOST_LABELS:,} different labels, the limit. "
            "Name the column of labels in data.columns.label."
        )


def _refuse_a_column_of_verdicts(table: Table, columns: ColumnTally) -> None:
    name = columns.verdict_column()
    if name:
        raise UserError(
            f"{table.path}: its column {name} holds 0 and 1 beside the answers, and 0 may mark "
            f"one not to learn. {USE_KTO} Else remove them. {how_to_ignore(name)}."
        )


def _refuse_too_great_a_loss(request: TokenizeRequest, tally: Tally, is_empty: bool) -> None:
    """Raise a `UserError` if no row is left, too many are dropped, or most pairs are cut alike."""
    key = request.key
    encoding = request.encoding
    events = "; ".join(tally.event_notes(encoding.max_length))
    advice = "Correct the rows"
    if tally.longest:
        advice = _advice_for_long_rows(encoding, tally.longest)
    if is_empty:
        raise UserError(f"{key}: no row with a supervised token is left: {events}. {advice}.")

    # Held-out rows need no such guard, since a score says how many of them it left out.
    is_guarded = encoding.recipe.data.too_long == "auto" and key == "data.train"
    dropped = tally.events[Event.DROPPED]
    if is_guarded and dropped > MOST_DROPPED_SHARE * tally.samples:
        raise UserError(
            f"{key}: {dropped:,} of {tally.samples:,} rows are too long: {events}. {advice}."
        )
    if encoding.rules is Rules.CURRENT and tally.events[Event.CUT_ALIKE] > tally.samples / 2:
        raise UserError(f"{key}: most pairs teach nothing: {events}. {advice}.")


def _advice_for_long_rows(encoding: Encoding, longest: int) -> str:
    positions = encoding.max_positions
    if positions and longest > positions:
        advice = (
            f"The longest row has {longest:,} tokens, and the model only {positions:,} positions. "
            "Shorten the rows"
        )
        if encoding.max_length < positions:
            advice += f", or raise data.max_length to {positions}"
    else:
        advice = f"Raise data.max_length to {longest}, which holds every row"
    if encoding.processor:
        advice += ", or lower data.max_pixels"
    if encoding.answer_room:
        advice += f", or lower objective.max_new_tokens, whose {encoding.answer_room:,} are counted"
    if encoding.recipe.data.too_long == "auto":
        advice += ", or set data.too_long to drop"
        if not encoding.answer_room:
            advice += " or truncate"
    return advice
