"""The encoder for rows whose answers the model writes itself during training."""

import json

from safetune.data.encode.drafts import Draft, DraftKind, DraftSample
from safetune.data.encode.encoder import Encoder
from safetune.data.encode.tally import Event
from safetune.data.images.media_names import MEDIA
from safetune.data.in_memory import as_json
from safetune.data.rows import BadRow, plain_name
from safetune.data.sample import IGNORE, Tokens
from safetune.data.schemas.known_layouts import REFERENCE
from safetune.data.schemas.layouts import Layout
from safetune.data.schemas.record import RowRecord
from safetune.recipe.schema import Json

# A reward gets these as its `prompts`, and no media at all.
NOT_FOR_REWARDS = {"prompt", "messages", *MEDIA}


class PromptEncoder(Encoder):
    """Gives the tokens that `generate` would give the model for the row. None is supervised."""

    def drafts(self, record: RowRecord, events: set[Event]) -> list[DraftSample]:
        if record.prompt[-1]["role"] == "assistant":
            raise BadRow("has no prompt before its answer. Add one")
        self.resolve_special_tokens(record, events)  # only for its notes
        ids = self.prompt_ids(record)
        return [DraftSample([Draft(DraftKind.TOKENS, tokens=Tokens(ids, [IGNORE] * len(ids)))])]


def values_for_rewards(record: RowRecord, values: Json, layout: Layout) -> bytes:
    """Return the `prompt` and the `columns` of a row's `PromptRow`, as JSON."""
    columns = {
        name: value for name, value in values.items() if plain_name(name) not in NOT_FOR_REWARDS
    }
    if REFERENCE in layout.columns:
        columns.setdefault("completion", layout.value(values, REFERENCE))
    elif record.answers:  # a chat that ends with its right answer
        columns.setdefault("completion", record.answers[0][-1]["content"])
    prompt = record.prompt if record.from_messages else record.prompt[-1]["content"]
    return json.dumps(as_json({"prompt": prompt, "columns": columns})).encode()
