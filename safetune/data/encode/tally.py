"""Counts what happens to rows as they are tokenized, for the notes that a user reads."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum

MOST_UNUSED_NAMED = 20


class Event(Enum):
    """Something that happened to a row. Its value is the text of its note."""

    SKIPPED = "bad rows skipped"
    BLANK = "rows of empty text left out"
    TYPED_SPECIAL_TOKEN = "rows with a typed special token, which stays text"
    TEMPLATED = "rows that went through a chat template beforehand, and are taken as they are"
    CUT_BY_TURN = (
        "rows cut into a sample for each turn, since the template drops earlier reasoning or stop "
        "tokens"
    )
    MOVED = (
        "rows whose system prompt or tools stand in the first message, since the template has no "
        "place for them"
    )
    LOST_IN_TEMPLATE = (
        "rows of which the chat template leaves out reasoning, tools, a call or a message, as when "
        "this run began"
    )
    IDENTICAL = "pairs whose two answers are identical, and so teach nothing"
    CUT_ALIKE = "pairs whose answers differ only after {max_length} tokens, and so teach nothing"
    UNKNOWN_TOKEN = (
        "prompts with characters that the tokenizer lacks, which become its unknown token"
    )
    SPLIT = "long texts split into pieces of {max_length} tokens"
    TRUNCATED = "rows truncated to {max_length} tokens"
    DROPPED = "rows left out for being over {max_length} tokens"
    UNSUPERVISED = "rows left out for having no supervised token within {max_length} tokens"


@dataclass
class Tally:
    """What there is to tell of some rows. Tallies of batches add up to that of a table."""

    events: Counter[Event] = field(default_factory=Counter)
    first_origins: dict[Event, str] = field(default_factory=dict)
    # Columns and keys of messages that nothing reads, as an ordered set.
    unused: dict[str, None] = field(default_factory=dict)
    has_reasoning: bool = False
    samples: int = 0
    supervised_tokens: int = 0
    truncated_tokens: int = 0  # those of the supervised tokens that truncation loses
    longest: int = 0  # the length of the longest sample that is too long

    def count(self, event: Event, origin: str) -> None:
        """Counts an event in the row that `origin` names, such as `train.csv line 12`."""
        self.events[event] += 1
        self.first_origins.setdefault(event, origin)

    def add(self, later: "Tally") -> None:
        """Adds the tally of rows that come after these."""
        self.events += later.events
        self.first_origins = later.first_origins | self.first_origins
        self.unused |= later.unused
        self.has_reasoning |= later.has_reasoning
        self.samples += later.samples
        self.supervised_tokens += later.supervised_tokens
        self.truncated_tokens += later.truncated_tokens
        self.longest = max(self.longest, later.longest)

    def event_notes(self, max_length: int) -> list[str]:
        """Returns a line for each kind of event that happened, with its count and its first row."""
        notes = []
        for event in Event:
            if self.events[event]:
                what = event.value.format(max_length=max_length)
                notes.append(f"{what}: {self.events[event]:,} (first: {self.first_origins[event]})")
        return notes

    def notes(self, max_length: int) -> list[str]:
        """Returns the lines on events, on what truncation loses and on what is not used."""
        notes = self.event_notes(max_length)
        if self.truncated_tokens:
            share = self.truncated_tokens / self.supervised_tokens
            notes.append(f"truncation loses {share:.1%} of the supervised tokens")
        if self.unused:
            names = [name[:40] for name in self.unused]
            note = f"not used: {', '.join(names[:MOST_UNUSED_NAMED])}"
            if len(names) > MOST_UNUSED_NAMED:
                note += f" and {len(names) - MOST_UNUSED_NAMED:,} more"
            notes.append(note)
        return notes
