"""The memory-bound chains of a block: norms, rotary embeddings and gated activations.

A module gets one of these only if it is seen to compute the same formula. `model/forwards.py` puts
them on a model, and `compiler.py` says how a chain becomes one kernel.
"""
