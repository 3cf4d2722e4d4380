"""Arrays and pytrees. Nothing here knows of optimizers."""
