"""The options of a claim run, which pytest and `circuit-claims verify` share."""

from typing import Any

OPTIONS: dict[str, dict[str, Any]] = {
    "study": {"action": "append", "metavar": "S", "help": "a built-in study or a TOML file; repeatable"},
    "subject": {
        "action": "append",
        "metavar": "S",
        "help": "a built-in subject, TOML file or record; repeatable",
    },
    "model": {
        "action": "append",
        "metavar": "M",
        "help": "other weights for the subject's features; repeatable",
    },
    "device": {"metavar": "D", "help": "a torch device (default: CUDA if it is there, else the CPU)"},
    "dtype": {"choices": ["float32", "bfloat16", "float16"], "help": "in place of the subject's own"},
    "engine": {"choices": ["fast", "circuit-tracer"], "help": "what runs the model (default: fast)"},
    "reference": {"action": "store_true", "help": "also compare with circuit-tracer, and trace the headline"},
    "download-all": {"action": "store_true", "help": "also run controls that fetch every transcoder layer"},
    "out": {"metavar": "DIR", "help": "for the record and report (default: a new folder in claim-runs/)"},
}
