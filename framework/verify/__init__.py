"""A short check that an experiment gives one result, whatever its layout or interruptions."""
