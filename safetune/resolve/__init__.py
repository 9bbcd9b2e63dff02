"""From a recipe to a resolved job and its execution plan."""
