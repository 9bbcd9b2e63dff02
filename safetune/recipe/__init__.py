"""The typed schema of a recipe, and how one is loaded.

`schema.py` joins the sections, each of which has a file of its name. `load.py` turns a recipe file
and its overrides into a `Recipe`, and `convert/` turns other tools' files into recipes.
"""
