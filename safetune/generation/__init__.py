"""Generating answers with a sharded model."""
