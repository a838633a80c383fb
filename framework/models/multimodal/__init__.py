"""Models that join image and text encoders."""
