"""From what a user names to a checked GGUF file on this machine."""
