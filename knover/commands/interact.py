"""Chat in a terminal, or on a pipe."""

from knover.config.jobs import BUILDS_A_MODEL, LIVE_JOBS, RANK_JOBS
from knover.planning.job_spec import JobSpec, Needs
from knover.planning.option_checks import check_writes_replies
from knover.planning.plan import Plan


def run(plan: Plan) -> None:
    from knover.commands.building import build_generator, report_cuts
    from knover.terminal.chat import Chat

    task = build_generator(plan)
    Chat(task).run()
    report_cuts(task, task.engine.builder)


SPEC = JobSpec(
    name="interact",
    summary="Chat with a model. [NEXT] starts a new conversation and [EXIT] quits.",
    run=run,
    needs=Needs.TRAINED_MODEL,
    kinds=BUILDS_A_MODEL | RANK_JOBS | LIVE_JOBS,
    prints_result=True,
    check=check_writes_replies,
    continues_conversations=True,
)
