"""From what a row says to its tokens.

An `Encoder` (`encoder.py`) turns a record into drafts, which are texts with the spans to supervise,
and then many drafts at once into tokens. `chats.py` is its part for chat templates, and
`typed_tokens.py` and `templated.py` decide what a special token in a row's text means.
`preferences.py` has the encoders for pairs and labelled answers.

`tokenize.py` runs an encoder over whole tables, a batch at a time (`batch.py`) on all cores
(`cores.py`). It applies the length rule (`lengths.py`) and counts what happened (`tally.py`).
`questions.py` reads the rows that `generate` and `eval` are to answer.
"""
