"""The formats of quantized checkpoints, one in each file.

To add one, subclass the three classes of `protocol.py` in a new file, and list it in
`supported.py`. `mxfp4.py` is the shortest example.
"""
