"""The start-up proof: each optimization must give the plain path's result."""
