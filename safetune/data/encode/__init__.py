"""From what a row says to its tokens."""
