"""Language models: chats, plain text and captions."""
