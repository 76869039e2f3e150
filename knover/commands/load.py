"""The job behind knover.load. It is planned like the others, and knover/api runs it."""

from knover.config.jobs import BUILDS_A_MODEL, LIVE_JOBS
from knover.planning.job_spec import JobSpec, Needs

SPEC = JobSpec(
    name="load",
    run=None,
    needs=Needs.TRAINED_MODEL,
    kinds=BUILDS_A_MODEL | LIVE_JOBS,
    never_takes=("log_dir", "debug", "run_mode", "dry_run"),
    continues_conversations=True,
)
