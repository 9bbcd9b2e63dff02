"""Checks our masks under the publishers' chat templates in TRL's wheel.

Each is compared with the markers of its `_training` twin.

    pip install trl==1.20.0; python benchmarks/templates.py [FOLDER_OF_TEMPLATES] [--show]

A row is silently wrong if it is accepted, and an assistant's word is unsupervised or supervised
twice, someone else's word is supervised, a system prompt or a tool is not shown, or a sample's
supervised text does not end at a stop token.
"""

import importlib.util
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.chats import faults_in, prepared, supervised_runs, tokenizer_for

from safetune.data.chat.forms import form_of
from safetune.data.templates import render_with
from safetune.errors import UserError
from safetune.recipe.versions import Rules

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "stock",
            "description": "Counts T9x parts",
            "parameters": {
                "type": "object",
                "properties": {"part": {"type": "string", "description": "Its name"}},
            },
        },
    }
]
# The stop tokens in these families' generation configs. Each counts where its template writes it.
STOPS = (
    "<|im_end|> <|eot_id|> <|eom_id|> <end_of_turn> <turn|> <|tool_response> <|return|> "
    "<|call|> <|end_of_text|> "
    "<｜end▁of▁sentence｜> <|END_OF_TURN_TOKEN|> <end_of_utterance> <|observation|> "
    "<|endoftext|> <|eot|> "
    "<|content_model_end_sampling|>"
)
OWN_STOPS = {"glm": "<|user|>", "phi": "<|end|>", "laguna": "</assistant>"}


def said(role: str, content: str | None, **more: object) -> dict:
    return {"role": role, "content": content, **more}


def call(word: str, number: int) -> dict:
    return {
        "id": f"call_{number}",
        "type": "function",
        "function": {"name": "stock", "arguments": {"part": word}},
    }


ASKED, ANSWERED = said("user", "Uone"), said("assistant", "Aone")
TURNS = [ASKED, ANSWERED, said("user", "Utwo"), said("assistant", "Atwo")]
RESULT = said("tool", "Tone", tool_call_id="call_1", name="stock")
ROWS = {
    "plain turns": {"messages": TURNS},
    "system prompt": {"messages": [said("system", "Sone"), *TURNS]},
    "tools": {
        "messages": [
            ASKED,
            said("assistant", None, tool_calls=[call("Cone", 1)]),
            RESULT,
            *TURNS[1:],
        ],
        "tools": TOOLS,
    },
    "system prompt and tools": {"messages": [said("system", "Sone"), *TURNS], "tools": TOOLS},
    "parallel calls": {
        "messages": [
            ASKED,
            said("assistant", "Atwo", tool_calls=[call("Cone", 1), call("Ctwo", 2)]),
            RESULT,
            RESULT | {"content": "Ttwo", "tool_call_id": "call_2"},
            ANSWERED,
        ],
        "tools": TOOLS,
    },
    "a last call": {
        "messages": [ASKED, said("assistant", None, tool_calls=[call("Cone", 1)])],
        "tools": TOOLS,
    },
    "reasoning in a key": {
        "messages": [
            ASKED,
            ANSWERED | {"reasoning_content": "Rone"},
            TURNS[2],
            TURNS[3] | {"reasoning_content": "Rtwo"},
        ]
    },
    "reasoning inline": {
        "messages": [
            ASKED,
            said("assistant", "<think>\nRone\n</think>\n\nAone"),
            TURNS[2],
            said("assistant", "<think>\nRtwo\n</think>\n\nAtwo"),
        ]
    },
}


def was_right_in_format_1(row: dict, tokenizer: object, stops: list[str]) -> bool:
    try:
        return not faults_in(
            prepared([row], tokenizer, stops, rules=Rules.FORMAT_1), tokenizer, row, stops
        )
    except UserError:
        return False


def twins_runs(twin: str, tokenizer: object, row: dict) -> list[str] | None:
    form = form_of(twin)
    messages = form.shaped(
        [form.with_reasoning_moved(m | {"content": m["content"] or ""}) for m in row["messages"]]
    )
    try:
        text, spans = render_with(
            tokenizer, twin, messages, tools=row.get("tools"), return_assistant_tokens_mask=True
        )
    except Exception:
        return None
    return [text[start:end] for start, end in spans]


def difference(ours: list[list[str]], theirs: list[str], stops: list[str]) -> str:
    one = re.sub(r"\s", "", "".join(run for runs in ours for run in runs))
    other = re.sub(r"\s", "", "".join(theirs))
    if one == other:
        return "the same, white space apart"
    if len(ours) > 1:
        return "we give a turn its own sample"
    if re.findall(r"[ACR](?:one|two)", one) != re.findall(r"[ACR](?:one|two)", other):
        return "the twin writes other content"
    ends = "|".join(map(re.escape, stops))
    if re.sub(ends, "", one) == re.sub(ends, "", other):
        return "they differ in a stop token"
    return "they differ in the text that opens a turn"


def main() -> None:
    given = [word for word in sys.argv[1:] if not word.startswith("--")]
    folder = (
        Path(given[0])
        if given
        else Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    )
    counts: dict[str, Counter] = {name: Counter() for name in ROWS}
    compared: Counter[str] = Counter()
    os.chdir(scratch := tempfile.mkdtemp())
    os.environ["SAFETUNE_CACHE"] = scratch
    for path in sorted(
        path for path in folder.glob("*.jinja") if not path.stem.endswith("_training")
    ):
        template, twin = path.read_text(), path.with_stem(f"{path.stem}_training")
        own = [stop for family, stop in OWN_STOPS.items() if path.stem.startswith(family)]
        stops = ["</s>", *(stop for stop in (*STOPS.split(), *own) if stop in template)]
        tokenizer = tokenizer_for(template, stops)
        for name, row in ROWS.items():
            try:
                data = prepared([row], tokenizer, stops)
            except UserError as error:
                counts[name]["refused"] += 1
                if was_right_in_format_1(row, tokenizer, stops):
                    counts[name]["needless"] += 1
                    print(f"{path.stem}, {name}: NEEDLESSLY refused")
                print(
                    f"{path.stem}, {name}: refused: {str(error)[-230:]}"
                ) if "--show" in sys.argv else None
                continue
            if faults := faults_in(data, tokenizer, row, stops):
                print(f"{path.stem}, {name}: WRONG: {'; '.join(faults)}")
            moved = any("stand in the first message" in note for note in data.notes)
            counts[name]["wrong" if faults else "moved" if moved else "right"] += 1
            if (
                twin.exists()
                and (theirs := twins_runs(twin.read_text(), tokenizer, row)) is not None
            ):
                ours = [supervised_runs(example, tokenizer) for example in data.train]
                compared[kind := difference(ours, theirs, stops)] += 1
                if "--show" in sys.argv and not kind.startswith(("the same", "we give")):
                    print(f"{path.stem}, {name}: {kind}:\n    {ours[0]}\n    {theirs}")
    print(
        "| Rows | Right | Right, with the system prompt or tools moved | Refused | Silently wrong |"
    )
    print("| --- | --- | --- | --- | --- |")
    for name, count in counts.items():
        print(
            f"| {name} | {count['right']} | {count['moved']} | {count['refused']} | "
            f"{count['wrong']} |"
        )
    print(*(f"{count:4} beside a twin: {kind}" for kind, count in compared.most_common()), sep="\n")
    sys.exit(any(count["wrong"] + count["needless"] for count in counts.values()))


if __name__ == "__main__":
    main()
