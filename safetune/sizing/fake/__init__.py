"""The hardware of a rehearsal: a CPU that allocates as the target would, and computes little."""
