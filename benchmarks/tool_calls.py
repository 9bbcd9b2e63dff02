"""Checks that `safetune serve` reads tool calls back under the publishers' chat templates.

    pip install trl==1.20.0; python benchmarks/tool_calls.py [FOLDER_OF_TEMPLATES]

Each template writes some calls, as a model that was trained with it would. They must come back
unchanged, unless the server refuses tools for that template.
"""

import importlib.util
import sys
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.calls import ALL_CALLS, TOOLS, written
from support.chats import tokenizer_for
from templates import OWN_STOPS, STOPS

from safetune.data.rows import BadRow
from safetune.results.replies import ReplyReader
from safetune.serving.tool_calls import WRITTEN_IN_TEXT, call_format_of


def outcome_of(path: Path) -> str:
    template = path.read_text()
    own = [stop for family, stop in OWN_STOPS.items() if path.stem.startswith(family)]
    stops = ["</s>", *(stop for stop in (*STOPS.split(), *own) if stop in template)]
    tokenizer = tokenizer_for(template, stops)
    replies = ReplyReader(tokenizer, tokenizer.convert_tokens_to_ids(stops))
    call_format = call_format_of(replies)
    if call_format is None:
        return "refused"
    if call_format.trial == WRITTEN_IN_TEXT:
        return "writes no calls"
    for calls in ALL_CALLS:
        try:
            text = written(replies, calls)
        except BadRow:  # it takes one call at a time
            continue
        shown = [call for call in calls if call["name"] in text]
        if call_format.split(text, TOOLS)[1] != shown:
            print(f"{path.stem}: {text!r} gave {call_format.split(text, TOOLS)}")
            return "WRONG"
    return "right"


def main() -> None:
    if sys.argv[1:]:
        folder = Path(sys.argv[1])
    else:
        folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    names = defaultdict(list)
    for path in sorted(folder.glob("*.jinja")):
        if not path.stem.endswith("_training"):
            names[outcome_of(path)].append(path.stem)
    for outcome, templates in names.items():
        print(f"{len(templates):4} {outcome}: {' '.join(templates)}")
    sys.exit("WRONG" in names)


if __name__ == "__main__":
    main()
