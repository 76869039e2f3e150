"""Starts fit_ranking. knover/commands/fit_ranking.py has its options and its work."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:  # started by its path
        sys.path[0] = str(Path(__file__).resolve().parents[2])
    from knover.launch.main import main

    sys.exit(main("fit_ranking"))
