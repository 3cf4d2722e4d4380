"""How a state is stored, in buffers and nodes, and how it is viewed one parameter at a time."""
