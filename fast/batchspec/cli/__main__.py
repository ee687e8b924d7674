"""Runs the command from a checkout: ``python -m batchspec.cli``."""

from batchspec.cli import main

if __name__ == "__main__":
    main()
