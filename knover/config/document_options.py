"""Options for answering from documents."""

from dataclasses import dataclass

from knover.config.jobs import FILE_JOBS, LIVE_JOBS
from knover.config.schema import option

ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
NO_ENCODER = "none"

_WITH_DOCUMENTS = {"documents": True}


@dataclass(frozen=True)
class DocumentOptions:
    """Documents"""

    JOBS = FILE_JOBS | LIVE_JOBS

    documents: str = option(
        "",
        "A folder or a file of Markdown, text, HTML, tables or JSON entries. The passages that fit the conversation "
        "become its knowledge.",
        is_input_path=True,
    )
    document_fields: str = option(
        "",
        "Which of your columns or keys is an entry's id, section, title, question, text or url, as in "
        "question=frage,text=antwort. ignore=NAME leaves one out.",
        when=_WITH_DOCUMENTS,
    )
    document_encoding: str = option(
        "", "The encoding of the documents, such as gbk or cp1252. Unset: UTF-8.", when=_WITH_DOCUMENTS
    )
    max_passage_len: int = option(
        150,
        "The most words in a passage. A punctuation mark and a Chinese character count as one each.",
        when=_WITH_DOCUMENTS,
        at_least=8,
    )
    max_passages: int = option(3, "The most passages for one reply.", when=_WITH_DOCUMENTS, at_least=1, at_most=100)
    min_relevance: float = option(
        0.25,
        "A passage must fit the question at least so well, on a scale from 0 (unrelated) to 1 (the same text). "
        "0: always use the best passages.",
        when=_WITH_DOCUMENTS,
        at_least=0,
        at_most=1,
    )
    embedding_model: str = option(
        "",
        "The sentence encoder: a name on the hub, a sentence-transformers folder, or a checkpoint. none: search by "
        "words alone. Unset: with documents, the job's own model if it has an encoder, and otherwise "
        f"{ENGLISH_ENCODER} for English and {MULTILINGUAL_ENCODER} for other languages.",
        is_input_path=True,
    )
    embedding_query_prompt: str = option(
        "", "Text in front of each query, such as E5's 'query: '. Unset: the encoder's own.", when=_WITH_DOCUMENTS
    )
    embedding_passage_prompt: str = option(
        "", "Text in front of each passage, such as E5's 'passage: '. Unset: the encoder's own.", when=_WITH_DOCUMENTS
    )
    passage_reranker: str = option(
        "",
        "A cross-encoder or an NSPModel that scores the best passages again.",
        when=_WITH_DOCUMENTS,
        is_input_path=True,
    )
    reranked_passages: int = option(
        20, "How many passages it scores.", when={"passage_reranker": True}, at_least=1, at_most=100
    )
