"""The rounding error that `verify` allows: a multiple of a model's roundoff, and for underflow."""

ROUNDING_FACTOR, UNDERFLOW_ERROR, UNDERFLOW_THRESHOLD = 32, 1e-280, 1e-250
