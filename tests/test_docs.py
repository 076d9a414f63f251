"""The docs against the product."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_command_reference_equals_help():
    script = runpy.run_path(str(ROOT / "scripts/write_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["reference"](), (
        "run scripts/write_reference.py"
    )


def test_the_commit_recipe_asks_the_model_only_about_a_real_diff(counter, tmp_path):
    page = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    recipe = re.search(r"^git diff.*git commit.*$", page, re.M)[0].replace(
        "specdec", f"{sys.executable} -m specdec_cli"
    )
    people = {f"GIT_{role}_{key}": "test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    environment = os.environ | people | {"SPECDEC_TARGET": counter, "SPECDEC_MAX_TOKENS": "2"}

    def shell(command):
        return subprocess.run(
            command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    assert shell(f"git init -q; echo a > a; {recipe}").stderr == ""
    assert shell(f"git add a; {recipe}; git log --format=%s").stdout.endswith('\n!"\n')


def test_the_python_example_runs(counter, capsys):
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", page, re.S)[1]
    exec(re.sub(r'"\w+\.gguf"', lambda _: repr(counter), example), {})
    assert capsys.readouterr().out.startswith('!"#$%')
