"""Loading the sentence encoder that similarity_model names, for the jobs that score replies."""

import logging
from collections.abc import Callable, Sequence

from knover.common.errors import counted
from knover.config.options import Options
from knover.evaluation.rows import Row

logger = logging.getLogger(__name__)


def load_similarity(options: Options) -> Callable[[Sequence[Row]], None]:
    """What fills in the rows' similarities. It is loaded first, so that a wrong name fails before any work."""
    name = options.evaluation.similarity_model
    if not name:
        return lambda rows: None
    from knover.evaluation.meaning import measure_similarity
    from knover.retrieval.base import unit_vectors
    from knover.retrieval.encoder import load_encoder

    encoder = load_encoder(name, option="similarity_model")

    def measure(rows: Sequence[Row]) -> None:
        logger.info(f"similarity_model: {counted(sum(row.response is not None for row in rows), 'row')}.")
        measure_similarity(rows, lambda texts: unit_vectors(encoder.embed(texts)), name)

    return measure
