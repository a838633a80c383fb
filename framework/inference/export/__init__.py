"""A trained model in another library's format, for use without Lockstep."""
