"""Sources of guesses, one a file. Each implements `engine.drafter.Drafter`."""
