"""ZeRO's settings, and reading and writing what it shards."""
