"""The key under which a reference's or a teacher's results for a sequence are kept."""

from safetune.data.sample import Example
from safetune.data.store import hash64


def sequence_key(sequence: Example) -> int:
    """Return a hash of all that decides a model's outputs for a sequence's supervised tokens."""
    content = sequence.input_ids.astype("<i8").tobytes() + sequence.labels.astype("<i8").tobytes()
    if sequence.position_ids is not None:
        content += b"positions" + sequence.position_ids.astype("<i8").tobytes()
    if sequence.source is not None:
        content += b"source" + sequence.source.astype("<i8").tobytes()
    if sequence.media:
        content += sequence.media.digest
    return hash64(content)
