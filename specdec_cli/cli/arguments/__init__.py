"""From the command line, the environment and the settings file to checked options."""
