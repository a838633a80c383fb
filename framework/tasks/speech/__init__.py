"""Speech recognition, with Whisper or a CTC model."""
