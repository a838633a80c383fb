"""Images with masks: finding them, checking them, and what their values mean."""
