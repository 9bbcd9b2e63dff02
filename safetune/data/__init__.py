"""From files to rows to tokens to batches. `load.py` runs the whole pipeline.

`sources.py` and `readers/` turn files into rows, and `schemas/` turns each row into one record.
`chat/`, `images/` and `encode/` turn records into tokens, which `store.py` keeps on disk.
`splits.py` chooses the held-out rows, and `corpus.py` hands rows to `batches.py`.
`mixture.py` orders the rows of sources that have shares, and `streaming/` reads them as a run goes.
"""
