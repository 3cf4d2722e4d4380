"""What made a triple, and its arguments at a step."""
