"""The first-use check, which tests and times a model in a child process and stores a profile of it."""
