"""Which column plays which role, and what a row then says."""
