"""Text embeddings, trained on pairs, triplets or pairs with a score."""
