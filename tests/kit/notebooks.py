"""Runs an example notebook's cells in IPython, in this process."""

import json
import subprocess
import sys

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from circuit_claims.files import SUITE


def in_a_shell(command):
    subprocess.run(command, shell=True, check=True)


def run_notebook(name, monkeypatch, tmp_path, system=in_a_shell):
    """Returns its variables, and the value of each cell. Cells that are tagged `set-up` are only compiled."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # which IPython replaces
    shell, values = InteractiveShell(config=Config(HistoryManager={"enabled": False})), []
    shell.system = lambda command: system(shell.var_expand(command, depth=1))
    for cell in json.loads((SUITE / "examples" / name).read_bytes())["cells"]:
        source = "".join(cell["source"])
        if "set-up" in cell["metadata"].get("tags", ()):
            compile(shell.transform_cell(source), name, "exec")
        elif cell["cell_type"] == "code":
            done = shell.run_cell(source)
            done.raise_error()
            values.append(done.result)
    return shell.user_ns, values
