"""Writes what was learnt as a folder that PEFT and transformers load."""
