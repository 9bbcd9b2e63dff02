"""Causal attention with no mask, in memory that grows linearly with a row's length.

`interface.py` plugs it into transformers, and `metadata.py` is what stands in the mask's place.
"""
