"""Ranks, their device, and how they start and end."""
