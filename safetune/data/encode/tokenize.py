"""Tokenizing tables into a store: bad rows, long rows, and the count of both."""

import ast
import hashlib
import inspect
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from safetune.data.encode.batch import TableEncoder, Tally
from safetune.data.encode.cores import map_in_order, usable_cores
from safetune.data.encode.encoder import Encoder, Encoding
from safetune.data.rows import Row, on_purpose, plain_name
from safetune.data.schemas.columns import UNPAIRED, ColumnTally
from safetune.data.schemas.labels import MOST_LABELS
from safetune.data.sources import Table
from safetune.data.store import Store, StoreWriter, cached_store
from safetune.errors import UserError, did_you_mean
from safetune.recipe.versions import Rules

BATCH_ROWS, MEDIA_BATCH_ROWS, BATCH_CHARS = 256, 64, 2**18
MOST_LOST = 0.05
EVENTS = {
    "skipped": "bad rows skipped",
    "blank": "rows of empty text left out",
    "special": "rows with a typed special token, which stays text",
    "templated": "rows that went through a chat template beforehand, and are taken as they are",
    "per turn": "rows cut into a sample for each turn, since the template drops earlier reasoning or stop tokens",
    "moved": "rows whose system prompt or tools stand in the first message, since the template has no place for them",
    "lost": "rows of which the chat template leaves out reasoning, tools, a call or a message, as when this run began",
    "identical": "pairs whose two answers are identical, and so teach nothing",
    "cut alike": "pairs whose answers differ only after {max_length} tokens, and so teach nothing",
    "unknown": "prompts with characters that the tokenizer lacks, which become its unknown token",
    "split": "long texts split into pieces of {max_length} tokens",
    "truncated": "rows truncated to {max_length} tokens",
    "dropped": "rows left out for being over {max_length} tokens",
    "unsupervised": "rows left out for having no supervised token within {max_length} tokens",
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
    return cached_store(
        _cache_key(request, tokenizer), partial(_write, request, tokenizer, progress)
    )


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {
            "truncation": None,
            "padding": None,
        }
    else:
        rules = [sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs]
    parts = [
        type(tokenizer).__name__,
        rules,
        tokenizer.special_tokens_map,
        tokenizer("a")["input_ids"],
    ]
    return hashlib.sha256(
        json.dumps([*parts, tokenizer.split_special_tokens], default=str).encode()
    ).hexdigest()


def _cache_key(request: TokenizeRequest, tokenizer: PreTrainedTokenizerBase) -> str:
    settings = {
        "prompt_template",
        "text_rows",
        "max_length",
        "too_long",
        "bad_rows",
        "ignore",
        "special_tokens",
    }
    settings |= {
        "max_pixels",
        "max_images",
        "fetch_urls",
        "image_folder",
        "lossy_answers",
        "template",
        "supervise",
    }
    encoding, recipe = request.encoding, request.encoding.recipe
    parts = [
        [
            (str(Path(table.path).absolute()), table.version, table.encoding, table.layout)
            for table in request.tables
        ],
        recipe.data.model_dump(include=settings),
        [request.key, request.vocab_size, request.group_by, request.client_column],
        [recipe.objective.kind, recipe.objective.labels, recipe.model.new_tokens],
        [encoding.rules, encoding.stops, encoding.max_length, encoding.base_template],
        [request.encoder.__name__, encoding.processor and encoding.processor.settings],
        [tokenizer_digest(tokenizer), tokenizer.chat_template],
        # Another release of this package may read the same files differently.
        list(
            map(
                code_of,
                [
                    *sorted(Path(__file__).parents[1].rglob("*.py")),
                    Path(inspect.getfile(request.encoder)),
                ],
            )
        ),
    ]
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


@cache
def code_of(path: Path) -> str:
    """Without its comments, docstrings and layout."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                line
                for line in body
                if not (type(line) is ast.Expr and type(line.value) is ast.Constant)
            ]
    return ast.dump(tree)


def _write(
    request: TokenizeRequest,
    tokenizer: PreTrainedTokenizerBase,
    progress: bool,
    writer: StoreWriter,
) -> list[str]:
    """Returns the notes."""
    encoder, tally, places = (
        request.encoder(tokenizer, request.encoding),
        Tally(),
        itertools.count(1),
    )
    # A processor runs on torch's threads, which a forked process lacks. `expand_rows` uses the cores for it.
    workers = 1 if request.encoding.processor else usable_cores()
    most_rows = MEDIA_BATCH_ROWS if request.encoding.processor else BATCH_ROWS
    interval = 0.2 if sys.stderr.isatty() else 30
    title = f"Tokenizing {request.key}"
    with tqdm(desc=title, unit=" rows", disable=not progress, delay=1, mininterval=interval) as bar:
        for index, table in enumerate(request.tables):
            _check_key_columns(request, table)
            work = TableEncoder(
                table, encoder, request.vocab_size, request.group_by, request.client_column
            )
            batches = _batches(zip(places, table.read(), strict=False), most_rows)
            columns = ColumnTally()
            with closing(map_in_order(work, batches, workers)) as results:
                for batch in results:
                    for row, keys in batch.rows:
                        writer.add(row, (index, *keys))
                    writer.raw.update(b"".join(batch.raw))
                    tally.add(batch.tally)
                    columns.add(batch.columns)
                    _check_the_labels(request.key, len(writer.labels))
                    bar.update(len(batch.rows))
            if name := columns.doubtful():
                raise UserError(
                    f"{table.path}: its column {name} holds 0 and 1 beside the answers, and 0 may mark one not to "
                    f"learn. {UNPAIRED} Else remove them. {on_purpose(name)}."
                )
    writer.skipped = tally.events["skipped"]
    writer.has_reasoning = bool(tally.events["reasoning"])
    return _notes(request, tally, is_empty=not writer.tokens)


def _batches(rows: Iterable[tuple[int, Row]], most_rows: int) -> Iterator[list[tuple[int, Row]]]:
    batch, size = [], 0
    for place, row in rows:
        batch.append((place, row))
        size += len(repr(row.values))
        if len(batch) >= most_rows or size > BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _check_key_columns(request: TokenizeRequest, table: Table) -> None:
    for column in filter(None, (request.group_by, request.client_column)):
        if plain_name(column) not in map(plain_name, table.names):
            cure = f"Name one of: {', '.join(table.names[:20])}.{did_you_mean(column, table.names)}"
            raise UserError(f"{table.path}: has no column {column} to group its rows by. {cure}")


def _check_the_labels(key: str, count: int) -> None:
    if count > MOST_LABELS:
        cure = "Name the column of labels in data.columns.label."
        raise UserError(f"{key}: has over {MOST_LABELS:,} different labels, the limit. {cure}")


def _notes(request: TokenizeRequest, tally: Tally, is_empty: bool) -> list[str]:
    """Or the refusal, if too much of the data would be lost."""
    key, encoding = request.key, request.encoding
    counts = []
    for event, text in EVENTS.items():
        if tally.events[event]:
            what = text.format(max_length=encoding.max_length)
            counts.append(f"{what}: {tally.events[event]:,} (first: {tally.first[event]})")
    told = "; ".join(counts)
    if is_empty:
        cure = _cure_for_long_rows(encoding, tally.longest) if tally.longest else "Correct the rows"
        raise UserError(f"{key}: no row with a supervised token is left: {told}. {cure}.")
    is_guarded = encoding.recipe.data.too_long == "auto"
    # A score says how many held-out rows it left out.
    if is_guarded and key == "data.train" and tally.events["dropped"] > MOST_LOST * tally.samples:
        share = f"{tally.events['dropped']:,} of {tally.samples:,} rows are too long"
        raise UserError(f"{key}: {share}: {told}. {_cure_for_long_rows(encoding, tally.longest)}.")
    if encoding.rules is Rules.CURRENT and tally.events["cut alike"] > tally.samples / 2:
        raise UserError(
            f"{key}: most pairs teach nothing: {told}. {_cure_for_long_rows(encoding, tally.longest)}."
        )
    if tally.lost:
        counts.append(
            f"truncation loses {tally.lost / tally.supervised:.1%} of the supervised tokens"
        )
    unused = [name[:40] for name in tally.unused]
    if unused:
        more = f" and {len(unused) - 20:,} more" if len(unused) > 20 else ""
        counts.append(f"not used: {', '.join(unused[:20])}{more}")
    return [f"{key}: {count}." for count in counts]


def _cure_for_long_rows(encoding: Encoding, longest: int) -> str:
    if encoding.max_positions and longest > encoding.max_positions:
        cure = f"The longest row has {longest:,} tokens, and the model only {encoding.max_positions:,} positions"
        cure += ". Shorten the rows"
        if encoding.max_length < encoding.max_positions:
            cure += f", or raise data.max_length to {encoding.max_positions}"
    else:
        cure = f"Raise data.max_length to {longest}, which holds every row"
    if encoding.processor:
        cure += ", or lower data.max_pixels"
    if encoding.recipe.data.too_long == "auto":
        cure += ", or set data.too_long to drop or truncate"
    return cure
