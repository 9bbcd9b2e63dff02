"""From a file of one format to its rows."""
