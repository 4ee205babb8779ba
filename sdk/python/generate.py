"""Writes src/weirgate/_proto from the .proto files.

Run it after `pip install grpcio-tools==1.62.3`. Later ones write code that refuses older versions of protobuf.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCE = HERE.parents[1] / "crates/api/proto"
TARGET = HERE / "src/weirgate/_proto"
PROTOS = ["cursors", "groups", "reading", "streams", "tables"]
HEADER = "# Written by generate.py. Do not edit.\n# mypy: ignore-errors\n"

with tempfile.TemporaryDirectory() as scratch:
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--python_out={scratch}", f"--pyi_out={scratch}"]
    subprocess.run([*protoc, f"-I{SOURCE}", *(f"weirgate/v1/{name}.proto" for name in PROTOS)], check=True)
    (TARGET / "__init__.py").write_text(HEADER)
    for file in Path(scratch, "weirgate/v1").iterdir():
        code = file.read_text().replace("from weirgate.v1 import", "from . import")
        code = code.replace(f"'weirgate.v1.{file.stem}'", f"'weirgate._proto.{file.stem}'")
        (TARGET / file.name).write_text(HEADER + code)
