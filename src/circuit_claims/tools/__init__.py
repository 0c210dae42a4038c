"""The `circuit-claims` command."""
