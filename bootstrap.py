"""Sets up .venv with every extra at the pinned versions, then runs the rest of the command line in it.

python bootstrap.py pytest -m gpu --subject smollm2-360m
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")


def main() -> int:
    inputs = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    stamp = ENVIRONMENT / f"installed-{hashlib.sha256(inputs).hexdigest()[:16]}"
    if not stamp.exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")  # as `python -m venv` does
        install = [PROGRAMS / "python", "-m", "pip", "install", "-c", "constraints.txt", "-e", ".[dev]"]
        if failure := subprocess.call(install, cwd=ROOT):
            return failure
        for earlier in ENVIRONMENT.glob("installed-*"):
            earlier.unlink()
        stamp.touch()
    if len(sys.argv) == 1:
        return 0
    os.environ["PATH"] = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
    if os.name == "nt":
        return subprocess.call([PROGRAMS / sys.argv[1], *sys.argv[2:]])
    os.execvp(sys.argv[1], sys.argv[1:])  # so that Ctrl-C reaches the command alone


if __name__ == "__main__":
    sys.exit(main())
