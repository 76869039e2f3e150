"""Running a job as a process: its log, its signals, its ranks and its exit status."""
