"""The Python API, which the commands and the server also generate with.

A request goes through this package in one direction, and `session.py` is its front door:

1. `request.py` checks what is asked for.
2. `prompting.py` turns the request into the tokens of a prompt.
3. `reply_factory.py` makes a `Reply` for that prompt, with its token rule and its constraint.
4. `pool.py` adds the reply's sequence to the engine, and steps the engine.
5. `reply.py` turns the tokens of each round into text.
"""
