"""The length rule: what is kept of a sample that has more than `data.max_length` tokens."""

from dataclasses import dataclass

from safetune.data.encode.encoder import Encoder
from safetune.data.encode.tally import Event, Tally
from safetune.data.images.tokens import ExpandedSequence
from safetune.data.sample import IGNORE, Tokens

Sides = list[Tokens]


@dataclass(frozen=True)
class LengthRule:
    """Fits samples to the length limit, and counts in the tally what that costs."""

    encoder: Encoder
    tally: Tally

    @property
    def limit(self) -> int:
        return self.encoder.encoding.max_length

    def split_document(self, ids: list[int], origin: str) -> list[Tokens]:
        """Returns a long text in pieces, in which each of its tokens is predicted once.

        A later piece opens with the start token, or else with the token that comes before it.
        """
        self.tally.samples += 1
        self.tally.supervised_tokens += len(ids) - 1
        self.tally.count(Event.SPLIT, origin)
        pieces = [Tokens(ids[: self.limit], ids[: self.limit])]
        step = self.limit - 1
        for start in range(self.limit, len(ids), step):
            opening = self.encoder.start_ids[:1] or [ids[start - 1]]
            piece = ids[start : start + step]
            pieces.append(Tokens(opening + piece, [IGNORE, *piece]))
        return pieces

    def fit(self, sides: Sides, expanded: list[ExpandedSequence], origin: str) -> Sides | None:
        """Returns a sample as it is or truncated, or None if it is left out.

        The sides of a pair fare alike. `expanded` has the same sides, in data with images.
        """
        were_identical = _are_identical(sides)
        self.tally.samples += 1
        if self.encoder.encoding.answer_room:
            return self._prompt_with_room(sides, origin)
        self.tally.supervised_tokens += sum(self._supervised_counts(sides))
        if longest_side(sides) > self.limit:
            shortened = self._shortened(sides, expanded, origin)
            if shortened is None:
                return None
            sides = shortened

        supervised_counts = self._supervised_counts(sides)
        if self.encoder.has_source:
            _, source = sides
            supervised_counts = supervised_counts[:1]
            if self.encoder.tokenizer.unk_token_id in source.ids:
                self.tally.count(Event.UNKNOWN_TOKEN, origin)
        if not all(supervised_counts):
            self.tally.count(Event.UNSUPERVISED, origin)
            return None

        if _are_identical(sides):
            self.tally.count(Event.IDENTICAL if were_identical else Event.CUT_ALIKE, origin)
        return sides

    def _prompt_with_room(self, sides: Sides, origin: str) -> Sides | None:
        """Return a prompt whole, or None if its longest answer would not fit after it."""
        length = longest_side(sides) + self.encoder.encoding.answer_room
        if length <= self.limit:
            return sides
        self.tally.longest = max(self.tally.longest, length)
        self.tally.count(Event.DROPPED, origin)
        return None

    def _shortened(
        self, sides: Sides, expanded: list[ExpandedSequence], origin: str
    ) -> Sides | None:
        """Return a long row's sides cut to the limit, or None if it is dropped, and tally that."""
        encoder = self.encoder
        self.tally.longest = max(self.tally.longest, longest_side(sides))
        if expanded:
            cut = [sequence.truncated(self.limit).tokens for sequence in expanded]
        else:
            cut = [encoder.truncated(side, self.limit) for side in sides]
        lost_tokens = sum(self._supervised_counts(sides)) - sum(self._supervised_counts(cut))

        if encoder.encoding.truncates:
            self.tally.count(Event.TRUNCATED, origin)
            self.tally.truncated_tokens += lost_tokens
            return cut
        if lost_tokens or encoder.has_source or encoder.data.too_long == "drop":
            self.tally.count(Event.DROPPED, origin)
            return None
        # Only what follows the last answer is cut, such as the template's line break.
        return cut

    def _supervised_counts(self, sides: Sides) -> list[int]:
        """Returns how many tokens of each side the model predicts and is trained on."""
        predicted = [side.labels[self.encoder.label_shift :] for side in sides]
        return [len(labels) - labels.count(IGNORE) for labels in predicted]


def longest_side(sides: Sides) -> int:
    """Returns the length of a sample, which is that of its longer side."""
    return max(len(side.ids) for side in sides)


def _are_identical(sides: Sides) -> bool:
    return len(sides) == 2 and sides[0] == sides[1]
