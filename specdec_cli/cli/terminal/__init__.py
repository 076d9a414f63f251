"""Drawing text on a terminal, and reading from one."""
