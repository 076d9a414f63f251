"""Requests in, replies out. This is the Python API, and all that the commands generate with."""
