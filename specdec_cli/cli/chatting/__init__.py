"""The parts of `specdec chat`. Its loop and its commands are in `actions/chat.py`."""
