"""From files of conversations or plain text to samples."""
