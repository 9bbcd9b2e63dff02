"""Tokenizing tables into a store: bad rows, long rows, and the count of both."""

import ast
import hashlib
import inspect
import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import repeat
from pathlib import Path

from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from safetune.data.encode.encoder import Draft, Encoder, Tokens
from safetune.data.images.media import pack_media
from safetune.data.images.processor import Processor
from safetune.data.images.rows import TYPED
from safetune.data.images.tokens import Expanded, ImagePlacer, expand_rows
from safetune.data.rows import BadRow, Row, Rules, as_text, field, plain_name
from safetune.data.sample import IGNORE
from safetune.data.schemas.columns import UNPAIRED, ColumnCheck, on_purpose
from safetune.data.schemas.labels import MOST_LABELS
from safetune.data.sources import Table
from safetune.data.store import Store, StoreWriter, cached_store, hash64
from safetune.errors import UserError, did_you_mean
from safetune.recipe.data import DataSection

BATCH_ROWS, MEDIA_BATCH_ROWS, BATCH_CHARS = 1000, 64, 2**19
MOST_LOST = 0.05
EVENTS = {
    "skipped": "bad rows skipped",
    "blank": "rows of empty text left out",
    "special": "rows with a typed special token, which becomes that token unless data.special_tokens is text",
    "per turn": "rows cut into a sample for each turn, since the template drops earlier reasoning or stop tokens",
    "no system": "rows whose system prompt the chat template leaves out",
    "no tools": "rows whose list of tools the chat template leaves out",
    "no text beside calls": "rows in which the chat template leaves out the text beside a tool call",
    "lost": "rows of which the chat template leaves out reasoning, a call or a message",
    "identical": "pairs whose two answers are identical, and so teach nothing",
    "cut alike": "pairs whose answers differ only after {max_length} tokens, and so teach nothing",
    "unknown": "rows with characters that the tokenizer lacks, which become its unknown token",
    "split": "long texts split into pieces of {max_length} tokens",
    "truncated": "rows truncated to {max_length} tokens",
    "dropped": "rows dropped for being over {max_length} tokens",
    "unsupervised": "rows left out for having no supervised token within {max_length} tokens",
}


@dataclass(frozen=True)
class TokenizeRequest:
    """All that decides what a store holds, besides the tokenizer."""

    key: str  # `data.train`, `data.eval` or `data.test`
    tables: list[Table]
    data: DataSection
    vocab_size: int
    encoder: type[Encoder]
    group_by: str | None = None
    client_column: str | None = None
    stops: tuple[int, ...] = ()  # the stop tokens of the model's generation config
    rules: Rules = Rules.CURRENT
    processor: Processor | None = None  # where the job's rows have images


def tokenize_tables(request: TokenizeRequest, tokenizer: PreTrainedTokenizerBase, progress: bool) -> Store:
    return cached_store(_cache_key(request, tokenizer), lambda writer: _Pass(request, tokenizer, writer).run(progress))


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    else:
        rules = [sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs]
    parts = [type(tokenizer).__name__, rules, tokenizer.special_tokens_map, tokenizer("a")["input_ids"]]
    return hashlib.sha256(json.dumps([*parts, tokenizer.split_special_tokens], default=str).encode()).hexdigest()


def _cache_key(request: TokenizeRequest, tokenizer: PreTrainedTokenizerBase) -> str:
    settings = {"prompt_template", "text_rows", "max_length", "too_long", "bad_rows", "ignore", "special_tokens"}
    settings |= {"max_pixels", "max_images", "fetch_urls"}
    parts = [
        [(str(Path(table.path).absolute()), table.version, table.encoding, table.layout) for table in request.tables],
        request.data.model_dump(include=settings),
        [request.key, request.vocab_size, request.group_by, request.client_column, request.stops, request.rules],
        [request.encoder.__name__, request.processor and request.processor.settings],
        [tokenizer_digest(tokenizer), tokenizer.chat_template],
        # Another release of this package may read the same files differently.
        list(map(code_of, [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(inspect.getfile(request.encoder))])),
    ]
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


@cache
def code_of(path: Path) -> str:
    """Without its comments, docstrings and layout."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [line for line in body if not (type(line) is ast.Expr and type(line.value) is ast.Constant)]
    return ast.dump(tree)


class _Pass:
    """One pass over a request's tables."""

    def __init__(self, request: TokenizeRequest, tokenizer: PreTrainedTokenizerBase, writer: StoreWriter) -> None:
        self.request, self.writer = request, writer
        self.encoder = request.encoder(tokenizer, request.data, list(request.stops), request.rules)
        self.encoder.placer = ImagePlacer(request.processor, request.data) if request.processor else None
        self.unused: dict[str, None] = {}
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}
        self.rows = self.supervised = self.lost = self.longest = 0

    def run(self, progress: bool) -> list[str]:
        interval = 0.2 if sys.stderr.isatty() else 30
        title = f"Tokenizing {self.request.key}"
        with tqdm(desc=title, unit=" rows", disable=not progress, delay=1, mininterval=interval) as bar:
            for index, table in enumerate(self.request.tables):
                self._check_key_columns(table)
                kind = self.encoder.kind(table)
                for batch in self._batches(table, kind):
                    encoded = iter(self.encoder.encode([side for _, draft, _ in batch for side in draft.sides], kind))
                    rows = [[(side.shown, side.text, next(encoded)) for side in draft.sides] for _, draft, _ in batch]
                    expanded = expand_rows(self.request.processor, rows) if self.request.processor else repeat([])
                    for (number, draft, keys), sides, found in zip(batch, rows, expanded, strict=False):
                        if isinstance(found, BadRow):
                            self._bad_row(table, number, str(found))
                            continue
                        tokens = [(each.ids, each.labels) for each in found] or [tokens for _, _, tokens in sides]
                        for kept in self._fit(tokens, table, number, found):
                            self._write(kept, self._with_media(draft, found), (index, number, *keys))
                    bar.update(len(batch))
        return self._notes()

    def _with_media(self, draft: Draft, sides: list[Expanded]) -> Draft:
        if not sides:
            return draft
        stored = [side.truncated(self.request.data.max_length).stored() for side in sides]
        self.writer.add_raw("", digest := "".join(side.digest for side in stored).encode())
        return replace(draft, media=pack_media(stored), media_hash=digest)

    def _write(self, sides: list[Tokens], draft: Draft, keys: tuple[int, ...]) -> None:
        (ids, labels), second = sides[0], -1
        if sides[1:]:
            ids, labels, second = ids + sides[1][0], labels + sides[1][1], len(ids)
        self.writer.add({"input_ids": ids, "labels": labels}, draft.media, draft.media_hash, keys, second, draft.label)
        if len(self.writer.labels) > MOST_LABELS:
            cure = "Name the column of labels in data.columns.label."
            raise UserError(f"{self.request.key}: has over {MOST_LABELS:,} different labels, the limit. {cure}")

    def _check_key_columns(self, table: Table) -> None:
        for column in filter(None, (self.request.group_by, self.request.client_column)):
            if plain_name(column) not in map(plain_name, table.names):
                cure = f"Name one of: {', '.join(table.names[:20])}.{did_you_mean(column, table.names)}"
                raise UserError(f"{table.path}: has no column {column} to group its rows by. {cure}")

    def _batches(self, table: Table, kind: str) -> Iterator[list[tuple[int, Draft, tuple[int, int]]]]:
        request, batch, size = self.request, [], 0
        grouping = filter(None, (request.data.group_by, request.client_column))
        lenient = request.rules is not Rules.CURRENT
        columns = ColumnCheck(table.layout, table.names, request.data, grouping, self.unused, lenient)
        for row in table.read():
            try:
                if row.problem:
                    raise BadRow(row.problem)
                layout, used = columns.read(row.values)
                layout = table.layout if request.rules is Rules.FORMAT_1 else layout
                (drafts, events), keys = self.encoder.drafts(row.values, layout, table.path, kind), self._keys(row)
            except BadRow as problem:
                self._bad_row(table, row.number, str(problem))
                continue
            self.writer.add_raw(raw := repr(used), drafts[0].media_hash)
            if (
                kind in ("text", "prompted", "chat")
                and not self.encoder.keeps_text
                and self.encoder.special.search(raw.replace(TYPED, "") if request.processor else raw)
            ):
                self._count("special", table, row.number)
            for event in events:
                self._count(event, table, row.number)
            if kind == "text" and not (drafts[0].text + drafts[0].completion).strip():
                self._count("blank", table, row.number)
                continue
            for draft in drafts:
                batch.append((row.number, draft, keys))
                size += sum(len(side.text) + len(side.completion) for side in draft.sides) + len(draft.media)
                size += len(draft.tokens[0]) if draft.tokens else 0
            if len(batch) >= (MEDIA_BATCH_ROWS if request.processor else BATCH_ROWS) or size > BATCH_CHARS:
                yield batch
                batch, size = [], 0
        if name := columns.doubtful():
            raise UserError(
                f"{table.path}: its column {name} holds 0 and 1 beside the answers, and 0 may mark one not to learn. "
                f"{UNPAIRED} Else remove them. {on_purpose(name)}."
            )
        yield batch

    def _keys(self, row: Row) -> tuple[int, int]:
        """Without `group_by` a row is its own group, which keeps the pieces of a long text together."""

        def hashed(column: str) -> int:
            value = field(row.values, column)
            return hash64(as_text(str(value) if isinstance(value, bool) else value, column).strip().encode())

        self.rows += 1
        group_by, client_column = self.request.group_by, self.request.client_column
        return hashed(group_by) if group_by else self.rows, hashed(client_column) if client_column else 0

    def _fit(self, sides: list[Tokens], table: Table, number: int, expanded: list[Expanded]) -> list[list[Tokens]]:
        """What is kept of a row: itself, its beginning, its pieces or nothing. The sides of a pair fare alike."""
        ids, limit, kind = sides[0][0], self.request.data.max_length, table.layout.kind
        if (highest := max(max(values, default=0) for side in sides for values in side)) >= self.request.vocab_size:
            role = "input_ids" if highest in ids else "labels"
            name = f"field {table.layout.columns[role]}: " if kind == "tokens" else ""
            cause = f"has token id {highest}, but the model's ids end at {self.request.vocab_size - 1}"
            self._bad_row(table, number, f"{name}{cause}. Use the model's own tokenizer")
            return []
        if kind == "text" and len(ids) > limit and not {"chosen", "label"} & set(table.layout.columns):
            self._count("split", table, number)
            self.supervised += len(ids) - 1
            return [[piece] for piece in _split(ids, self.encoder.start[:1], limit)]
        first, alike = self.encoder.label_shift, "identical" if sides[1:] == sides[:1] else "cut alike"
        kept = supervised = [_supervised(labels[first:]) for _, labels in sides]
        self.supervised += sum(supervised)
        if (length := max(len(ids) for ids, _ in sides)) > limit:
            self.longest = max(self.longest, length)
            if self.request.data.too_long == "drop":
                self._count("dropped", table, number)
                return []
            self._count("truncated", table, number)
            whole = [side.truncated(limit) for side in expanded]
            sides = [(each.ids, each.labels) for each in whole] or [
                self.encoder.truncated(side, limit) for side in sides
            ]
            kept = [_supervised(labels[first:]) for _, labels in sides]
            self.lost += sum(supervised) - sum(kept)
        if self.encoder.has_source:
            kept = kept[:1]
            if any(self.encoder.tokenizer.unk_token_id in ids for ids, _ in sides):
                self._count("unknown", table, number)
        if not all(kept):
            self._count("unsupervised", table, number)
        elif sides[1:] == sides[:1]:
            self._count(alike, table, number)
        return [sides] if all(kept) else []

    def _bad_row(self, table: Table, number: int, problem: str) -> None:
        if self.request.data.bad_rows == "refuse":
            raise UserError(f"{table.path} {table.unit} {number}: {problem}, or set data.bad_rows: skip.")
        self._count("skipped", table, number, f": {problem}")

    def _count(self, event: str, table: Table, number: int, detail: str = "") -> None:
        self.counts[event] += 1
        self.first.setdefault(event, f"{Path(table.path).name} {table.unit} {number}{detail}")

    def _notes(self) -> list[str]:
        key, data = self.request.key, self.request.data
        met = {event: text.format(max_length=data.max_length) for event, text in EVENTS.items() if self.counts[event]}
        counts = [f"{text}: {self.counts[event]:,} (first: {self.first[event]})" for event, text in met.items()]
        raise_limit = f"Raise data.max_length (the longest row has {self.longest:,} tokens)"
        raise_limit += ", or lower data.max_pixels" if self.request.processor else ""
        if not self.writer.tokens:
            cure = raise_limit if self.longest else "Correct the rows"
            raise UserError(f"{key}: no row with a supervised token is left: {'; '.join(counts)}. {cure}.")
        loss = f"truncation loses {self.lost / self.supervised:.1%} of the supervised tokens"
        if data.too_long == "auto" and self.lost > MOST_LOST * self.supervised:
            cure = f"{raise_limit}, or set data.too_long to truncate or drop"
            raise UserError(f"{key}: {loss}: {'; '.join(counts)}. {cure}.")
        counts += [loss] if self.lost else []
        if unused := [name[:40] for name in (*self.unused, *self.encoder.unused_keys)]:
            more = f" and {len(unused) - 20:,} more" if len(unused) > 20 else ""
            counts.append(f"not used: {', '.join(unused[:20])}{more}")
        return [f"{key}: {count}." for count in counts]


def _supervised(labels: list[int]) -> int:
    return len(labels) - labels.count(IGNORE)


def _split(ids: list[int], start: list[int], limit: int) -> list[Tokens]:
    """Later pieces open with the start token, or else the token before, so each token is predicted once."""
    pieces = [(ids[:limit], ids[:limit])]
    for at in range(limit, len(ids), limit - 1):
        piece = ids[at : at + limit - 1]
        pieces.append(((start or [ids[at - 1]]) + piece, [IGNORE, *piece]))
    return pieces
