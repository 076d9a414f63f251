"""OpenAI's and Anthropic's APIs over HTTP. It translates requests and replies, and decodes nothing itself.

A request passes `log.py` and `guard.py`, and `app.py` routes it to a handler of its own (`handler.py`).
That has the body checked (`service.py`, `parameters.py`) and hands the replies to `engine_thread.py`. Their
text comes back through `reply_group.py`, and a writer from `formats/` puts it into the route's format.
"""
