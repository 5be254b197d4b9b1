"""From a `Problem` to its reachable states alone, for the matrix-free solver."""
