"""From a checkpoint to a sharded model with adapters and a bounded working set."""
