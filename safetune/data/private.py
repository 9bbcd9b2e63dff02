"""Files and folders that only their owner can read, since rows may be confidential."""

import os
from functools import partial
from pathlib import Path
from typing import BinaryIO


def private_file(path: Path) -> BinaryIO:
    """Open a new file for writing, which only its owner can read."""
    return open(path, "wb", opener=partial(os.open, mode=0o600))


def private_folder(path: Path) -> Path:
    """Make a folder that only its owner can enter, or close one that exists, and return it."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.chmod(0o700)
    return path
