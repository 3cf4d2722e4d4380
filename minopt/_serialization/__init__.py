"""State dicts, checkpoint files and configs. Nothing here knows about any particular rule."""
