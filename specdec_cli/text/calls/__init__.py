"""Tool calls as a model writes them.

`learning.py` finds a model's `CallFormat` in its template, and `described.py` has those that cannot be found
there. `reader.py` turns the model's text back into calls with JSON arguments. The grammar that holds the
model to the same format is in `constraints/`.
"""
