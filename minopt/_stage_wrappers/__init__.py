"""The wrappers that the kit cannot express: they decide which buffers there are, or their form."""
