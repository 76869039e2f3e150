"""A plugin with which gloo's stages run NCCL's schedule, 1F1B. It logs how many micro-batches a stage holds at once.

NCCL starts a batch's sends and receives together. gloo does one after the other, so here both neighbours agree on an
order: what goes forward comes first.
"""

import logging

from knover.runtime import rank_environment

if rank_environment.is_launched():
    import paddle.distributed as dist

    from knover.parallel import pipeline_schedule

    batch_isend_irecv = dist.batch_isend_irecv
    get_bwd_send_ops = pipeline_schedule._Stage.get_bwd_send_ops

    def goes_backward(operation):
        return (operation.op is dist.isend) == (operation.peer < dist.get_rank())

    def counting(stage, index):
        held = sum(output is not None for output in stage.output_chunks)
        logging.getLogger("knover").info(f"Micro-batches held: {held}")
        return get_bwd_send_ops(stage, index)

    dist.batch_isend_irecv = lambda operations: batch_isend_irecv(sorted(operations, key=goes_backward))
    pipeline_schedule.sends_block = lambda: False
    pipeline_schedule._Stage.get_bwd_send_ops = counting
