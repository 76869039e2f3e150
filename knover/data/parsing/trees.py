"""Message trees, such as OpenAssistant's, in which a message has several replies."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from knover.data.dialogue import RowError
from knover.data.parsing.names import Names
from knover.data.parsing.values import shown, take_marks
from knover.data.remarks import Remarks

Node = Mapping[str, Any]


def best_path(root: Node, names: Names, remarks: Remarks) -> list[Node]:
    """The messages from the root to a leaf, by way of the best reply at each step."""
    path, siblings = [], [root]
    while siblings:
        best, message = choose_reply(siblings, names, remarks)
        path.append(message)
        siblings = names.message.read(siblings[best], Remarks()).get("replies") or []
        if not isinstance(siblings, list) or not all(isinstance(node, Mapping) for node in siblings):
            raise RowError(f'expected "replies" to be a list of messages, found {shown(siblings)}.')
    return path


def choose_reply(siblings: Sequence[Node], names: Names, remarks: Remarks) -> tuple[int, Node]:
    """The index of the best of a message's replies, and that reply without the fields of the tree.

    The best has the lowest rank among those that are not marked as bad. It carries the worst as its rejected version.
    """
    fields = [names.message.read(node, Remarks()) for node in siblings]
    ranks = [as_number(found.get("rank")) for found in fields]
    best = min(range(len(siblings)), key=lambda index: (take_marks(fields[index], Remarks())[0] == 0, ranks[index]))
    remarks["replies are off the best path of their tree, and are not learnt"] += len(siblings) - 1
    message = {
        key: value for key, value in siblings[best].items() if names.message.meaning(key) not in ("replies", "rank")
    }
    worse = [index for index, rank in enumerate(ranks) if ranks[best] < rank < math.inf]
    if worse and names.role(str(fields[best].get("role"))) == "assistant":
        message["rejected"] = fields[max(worse, key=ranks.__getitem__)].get("content")
    return best, message


def as_number(value: Any) -> float:
    """A rank or a turn's number. What is no number comes last."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.inf
