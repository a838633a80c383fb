"""Finding entities in a text: its data, model, metric and export."""
