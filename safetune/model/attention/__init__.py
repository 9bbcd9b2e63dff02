"""Causal attention with no mask, in memory that grows in a straight line with the row."""
