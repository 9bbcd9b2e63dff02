"""Decides which column plays which role, and turns each row into a `RowRecord`.

`known_layouts.py` lists the layouts that are recognised, and says how to add one. `schema.py`
matches a table's columns against them, which gives its `Layout`. `reader.py` then reads each row.
"""
