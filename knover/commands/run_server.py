"""The server job."""

from contextlib import ExitStack

from knover.common.errors import Findings
from knover.config.jobs import BUILDS_A_MODEL, LIVE_JOBS, RANK_JOBS
from knover.config.options import Options
from knover.planning.job_spec import JobSpec, Needs
from knover.planning.option_checks import check_writes_replies
from knover.planning.plan import Plan
from knover.runtime import rank_environment
from knover.serving.options import ServerOptions
from knover.serving.origins import allowed_hosts, allowed_origins
from knover.serving.page.options import PageOptions, check_page


def run(plan: Plan) -> None:
    from knover.commands.building import build_generator, report_cuts
    from knover.serving.scheduler import Scheduler
    from knover.serving.server import bind, serve

    with ExitStack() as resources:
        listener = None
        if rank_environment.rank() == 0:  # before the model loads, so that a port in use is found at once
            listener = resources.enter_context(bind(plan.options.of(ServerOptions)))
        task = build_generator(plan)
        partner = build_generator(plan.partner, beside=task) if plan.partner else None
        serve(listener, Scheduler(task, partner, plan.options.of(ServerOptions)), plan.options)
    for side in filter(None, (task, partner)):
        report_cuts(side, side.engine.builder)


def _check(options: Options, findings: Findings) -> None:
    check_writes_replies(options, findings)
    check_page(options, findings)
    for parse in (allowed_hosts, allowed_origins):
        with findings.collecting():
            parse(options.of(ServerOptions))


SPEC = JobSpec(
    name="run_server",
    summary="Serve replies over HTTP: OpenAI's API, Knover's, and a chat page.",
    run=run,
    needs=Needs.TRAINED_MODEL,
    kinds=BUILDS_A_MODEL | RANK_JOBS | LIVE_JOBS,
    options=(ServerOptions, PageOptions),
    secret_variable="api_key",
    prints_result=True,
    check=_check,
    continues_conversations=True,
    also_takes=("partner_init_params",),
    partner_option="partner_init_params",
)
