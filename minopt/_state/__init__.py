"""What a state is: buffers, nodes, and the view by parameter that JAX's module has."""
