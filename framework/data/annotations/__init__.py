"""From records to samples: columns, roles and splits, checked and cached by one rank and mapped into memory by all."""
