"""Trains on rows as they are read, for `data.streaming`.

`buffers.py` reads a source's files a buffer of rows at a time, `chunks.py` tokenizes a few of those
rows, and `stream.py` mixes the sources into batches. Each knows where it stands as a few numbers,
which a checkpoint stores. No number depends on the ranks: every rank reads the whole stream.
`read_ahead.py` does that work during the step before.
"""
