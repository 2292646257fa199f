"""The public functions: one module per computation, with its signature, checks and outputs."""
