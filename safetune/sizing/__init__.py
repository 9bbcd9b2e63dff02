"""Memory before launch: rehearsals, plans, budgets and baselines."""
