"""From a conversation to tokens, and from generated tokens to text."""
