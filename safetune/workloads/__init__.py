"""What a kind of model is fed. To add a kind, write a class with the methods of `Workload`."""
