"""Ways to keep few activations: checkpoints, offload and tiles, all built on `recompute.py`.

`model/forwards.py` puts them on a model.
"""
