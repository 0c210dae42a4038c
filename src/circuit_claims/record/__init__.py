"""What a run leaves behind, and the one place that decides verdicts, status and exit code."""
