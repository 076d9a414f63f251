"""The wire formats, one to a file or folder. To add one, define its `Endpoint` and list that in `app.py`."""
