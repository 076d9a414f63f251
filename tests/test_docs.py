"""The docs against the product."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_command_reference_equals_help():
    script = runpy.run_path(str(ROOT / "scripts/write_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["reference"](), (
        "run scripts/write_reference.py"
    )


def test_the_python_example_runs(counter, capsys):
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", page, re.S)[1]
    exec(re.sub(r'"\w+\.gguf"', lambda _: repr(counter), example), {})
    assert capsys.readouterr().out.startswith('!"#$%')
