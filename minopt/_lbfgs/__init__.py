"""L-BFGS, which finds its own gradients: as a triple, and as one loop."""
