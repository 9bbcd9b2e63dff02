"""Sharded weights: DeepSpeed's engine and settings, the gathers, and the trained state by name."""
