"""A sweep's result table: built, shown, exported and watched."""
