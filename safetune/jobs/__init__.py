"""What each rank of a launched job runs."""
