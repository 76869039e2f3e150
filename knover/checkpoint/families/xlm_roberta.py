"""XLM-RoBERTa: RoBERTa under another name."""

from knover.checkpoint.families.roberta import Roberta


class XlmRoberta(Roberta):
    model_type = "xlm-roberta"
    class_prefix = "XLMRoberta"


FAMILY = XlmRoberta()
