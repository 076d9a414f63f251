"""Loading models, and fitting them to the machine."""
