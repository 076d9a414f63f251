"""The cache that the engine runs on: slots of tokens, trees of guesses, and the ways to undo them."""
