"""Low-rank adapters, through peft."""
