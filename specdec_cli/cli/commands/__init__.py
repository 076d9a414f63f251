"""Each command's options and help. Its work is in `actions`, which loads lazily to keep `--help` quick."""
