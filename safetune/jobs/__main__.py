"""The entry point of a rank that our own launcher started."""

import os
import sys

from safetune.cluster.launch import leave_outcome, start_as_child
from safetune.cluster.topology import is_first_rank
from safetune.jobs.rank import run_as_rank
from safetune.recipe.user_code import receive_objects

# Printing an answer must not fail in an ASCII locale.
sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
request = start_as_child()
receive_objects(request.pop("objects", {}))
result = run_as_rank(request)
if is_first_rank():
    leave_outcome({"result": result})
sys.stdout.flush()
os._exit(0)  # tearing the libraries down takes seconds
