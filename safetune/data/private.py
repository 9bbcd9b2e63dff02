"""Files and folders for rows, which only their owner can read."""

import os
from functools import partial
from pathlib import Path
from typing import BinaryIO


def private_file(path: Path) -> BinaryIO:
    """A new file that only its owner can read."""
    return open(path, "wb", opener=partial(os.open, mode=0o600))


def private_folder(path: Path) -> Path:
    """Rows may be confidential, and a machine may be shared. A folder that an older version made is closed too."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.chmod(0o700)
    return path
