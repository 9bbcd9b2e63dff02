"""Reads a checkpoint's tensors, holds them dense or quantized in a shard, and writes them back."""
