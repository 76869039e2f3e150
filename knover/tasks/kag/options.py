"""The options of PlatoKAG's two tasks."""

from dataclasses import dataclass
from typing import Any, ClassVar

from knover.config.jobs import INFER, LIVE_JOBS, MODEL_JOBS, SCORED_JOBS, TRAIN
from knover.config.schema import option

GENERATION, EMBEDDING = "KnowledgeAugmentedGeneration", "DenseEmbedding"
_JOINT = {"do_kag_training": True}


@dataclass(frozen=True)
class TopicOptions:
    """PlatoKAG's topic"""

    WHEN: ClassVar[dict[str, Any]] = {"task": (GENERATION, EMBEDDING)}

    max_topic_len: int = option(
        0,
        "Budget for the topic column, which leads the context. 0 leaves it out.",
        jobs=MODEL_JOBS,
        at_least=0,
        is_recorded=True,
    )
    chat_topic: str = option("", "The topic of a chat.", jobs=LIVE_JOBS, when={"max_topic_len": True})


@dataclass(frozen=True)
class JointOptions:
    """Training PlatoKAG's selector and generator together"""

    JOBS = SCORED_JOBS
    WHEN: ClassVar[dict[str, Any]] = {"task": GENERATION}

    do_kag_training: bool = option(
        False, "The knowledge column holds candidates, and the selector weighs them. false: the generator runs alone."
    )
    max_knowledge_num: int = option(32, "Candidates of a row. Later ones are dropped.", when=_JOINT, at_least=1)
    select_top_k: int = option(32, "The loss is over this many of the best candidates.", when=_JOINT, at_least=1)
    selector_init_params: str = option(
        "",
        "If init_params has no selector: a checkpoint, such as an NSPModel, whose transformer the selector starts as.",
        jobs=TRAIN,
        when=_JOINT,
        is_input_path=True,
    )


@dataclass(frozen=True)
class DenseOptions:
    """Vectors from PlatoKAG's selector"""

    JOBS = INFER
    WHEN: ClassVar[dict[str, Any]] = {"task": EMBEDDING}

    embedding_type: str = option(
        "src",
        "src embeds each row's topic and context. knowledge embeds its tgt column, as a knowledge item.",
        choices=("src", "knowledge"),
    )
    do_dense_emb: bool = option(True, "Knover's switch for this task. It must be true.")
