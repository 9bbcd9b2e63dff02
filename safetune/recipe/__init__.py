"""The typed schema of a recipe, and loading one."""
