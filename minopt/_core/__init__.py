"""Everything that is done once for all rules: pytrees, dtypes, buffers, jit."""
