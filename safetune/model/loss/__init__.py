"""The loss at the model's head, computed without the full logits. `head.py` is the entry."""
