"""The checks that every reader of images and labels makes before a run."""
