"""Arguments, exit codes and error display."""
