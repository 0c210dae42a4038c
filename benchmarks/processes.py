"""Runs a whole command, and watches its memory."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from circuit_claims.files import SUITE

CLI = str(Path(sys.executable).with_name("circuit-claims"))
SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
name, revision = sys.argv[1].split("@")
model = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32, local_files_only=True)
tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, local_files_only=True)
with torch.no_grad():
    model(**tokenizer("Paris:EUR :: Tokyo:JPY :: Mumbai:", return_tensors="pt"))
"""


def run(*command, codes=(0,), **environment):
    """Returns the peak of memory apart from mapped files, in GB."""
    peak = 0
    with psutil.Popen(
        list(map(str, command)), cwd=SUITE, stdout=subprocess.DEVNULL, env=os.environ | environment
    ) as child:
        while child.poll() is None:
            memory = child.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.01)
    assert child.returncode in codes
    return peak / 1e9
