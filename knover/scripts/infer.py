"""Write a reply or a score for each row, into save_path/inference_output.txt."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:  # started by its path
        sys.path[0] = str(Path(__file__).resolve().parents[2])
    from knover.launch.main import main

    sys.exit(main("infer", __doc__))
