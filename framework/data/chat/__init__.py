"""Conversations: from the rows of a file to samples."""
