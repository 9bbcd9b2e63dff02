"""Readers turn a file of one format into rows. `files.py` chooses the reader for a file."""
