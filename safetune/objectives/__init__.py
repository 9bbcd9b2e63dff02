"""What training minimises.

`objective.py` is the interface, `policy.py` is the model as an objective sees it, and `choose.py`
makes the objective that a recipe names.
"""
