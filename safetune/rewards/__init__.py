"""What GRPO's completions are worth.

`functions.py` calls a reward that is a function, the user's or one of `built_in.py`, and `model.py`
a reward model. `advantages.py` compares the rewards within each group, and `grading.py` makes a
step's samples of all that.
"""
