"""`python -m safetune`, which is the `safetune` command."""

from safetune.cli import main

main()
