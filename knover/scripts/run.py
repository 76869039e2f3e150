"""Run the job that run_mode names, which is usually set in the file of yaml_config."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:  # started by its path
        sys.path[0] = str(Path(__file__).resolve().parents[2])
    from knover.launch.main import main_by_run_mode

    sys.exit(main_by_run_mode())
