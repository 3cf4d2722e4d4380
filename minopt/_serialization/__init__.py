"""State dicts, checkpoint files and configs. None knows a particular rule."""
