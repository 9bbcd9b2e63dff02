"""Saving a run's state, resuming from it, and opening what a run has saved."""
