"""`python -m circuit_claims`, for where the command is not on the path, as in many notebooks."""

from circuit_claims.tools.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
