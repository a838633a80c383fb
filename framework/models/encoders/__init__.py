"""An encoder reads its modality from a batch, and gives a vector for each part of it and one for the whole."""
