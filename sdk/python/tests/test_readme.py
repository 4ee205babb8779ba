"""The manual's code blocks run, in order, as one program."""

import os
import re
import subprocess
import sys
from pathlib import Path

from servers import Server, program

README = Path(__file__).parents[1] / "README.md"


def test_the_code_blocks_run(server: Server, tmp_path: Path) -> None:
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", README.read_text(), re.MULTILINE | re.DOTALL)
    steps = [
        code if kind == "python" else f"subprocess.run(['sh', '-ec', {code!r}], check=True)" for kind, code in blocks
    ]
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/weirgate").symlink_to(program("WEIRGATE"))
    environment = os.environ | {"WEIRGATE_SERVER": server.url, "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    command = [sys.executable, "-X", "dev", "-c", "\n".join(["import subprocess", *steps])]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert ran.returncode == 0, ran.stderr
    assert "Traceback" not in ran.stderr and "Warning" not in ran.stderr, ran.stderr
    assert ran.stdout.count("billing") == 2 and "39.50" in ran.stdout
