"""Routed experts: their stacked weights, their forward pass, and their load."""
