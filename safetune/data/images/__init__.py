"""Images: where a row has them, their pixels, and the tokens that stand for them.

A row with images is read as a row of text, in which one character marks each image's place.

- `media_names.py` and `columns.py` find a table's image columns, and `rows.py` a row's images.
- `references.py` locates an image's bytes, and `pixels.py` decodes them.
- `processor.py` wraps the model's own processor, and `tokens.py` labels the tokens that it makes.
- `media.py` is what training is given, and `count.py` tells a plan how many images a row has.
"""
