"""The wire formats, one to a file. To add one, define its `Endpoint` and list that in `app.py`."""
