"""Chat templates: how to give them a conversation, and which of their text the model should write.

No file here knows any one template. Each finds out what a template does by rendering with it.

- `forms.py` renders, and puts messages into the form that a template reads.
- `fitting.py` moves a system prompt or tools for which a template has no place.
- `pieces.py` follows each piece of a conversation through a template.
- `turns.py` uses that to find the characters to supervise.
- `prompts.py` renders a prompt for generation, and `stops.py` finds the tokens that end a turn.
- `format1.py` keeps the masks of the oldest stored runs.
"""
