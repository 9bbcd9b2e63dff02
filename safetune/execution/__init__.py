"""The `ExecutionPlan` and its parts: plain records that say how a job runs."""
