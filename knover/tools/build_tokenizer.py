"""Build a tokenizer and a matching model JSON (in save_path) from your own data (input_file)."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:  # started by its path
        sys.path[0] = str(Path(__file__).resolve().parents[2])
    from knover.launch.main import main

    sys.exit(main("build_tokenizer", __doc__))
