"""Rewrite docs/commands.md from `--help`. A test fails while the two differ."""

import os
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/commands.md"
COMMANDS = ("", "run", "batch", "chat", "serve", "bench", "verify", "inspect", "models", "pull")


def reference() -> str:
    sections = ["# Commands\n\nThis is `--help`, copied by `scripts/write_reference.py`.\n"]
    for command in COMMANDS:
        arguments = [sys.executable, "-m", "specdec_cli", *command.split(), "--help"]
        text = subprocess.check_output(arguments, env=os.environ | {"COLUMNS": "120"}, encoding="utf-8")
        sections.append(f"## {f'specdec {command}'.strip()}\n\n```text\n{text}```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
