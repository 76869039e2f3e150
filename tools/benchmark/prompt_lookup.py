"""Greedy replies with prompt lookup, against the same without it. The times include encoding the prompt.

Usage: python -m tools.benchmark.prompt_lookup [MODEL [OPTION=VALUE ...]]
"""

import sys
import time
from typing import Any

import knover
from knover.decoding.ranking import Candidate
from tools.benchmark.workloads import CHAT_MODEL

LEAST_SPEEDUP, MOST_TOKENS = 1.5, 80
RETURNS = (
    "Returns are accepted within 30 days of delivery, provided that the item is unused and in its original packaging. "
    "To start a return, sign in to your account, open the order, and print the prepaid label. Refunds are made to the "
    "original payment method within five working days of the parcel reaching our warehouse. Gift cards and "
    "personalised items cannot be returned."
)
ROUTER = (
    "To reset the router, hold the small button on the back for ten seconds, until the power light flashes orange. "
    "Wait two minutes for it to start again. Then connect to the network whose name is printed on the label, open the "
    "settings page in a browser, and choose a new password. A reset erases the guest network and all port forwarding "
    "rules."
)
MUSEUM = (
    "The museum is open from Tuesday to Sunday, between ten in the morning and six in the evening, and until nine on "
    "Fridays. Admission is free for children under twelve and for students with a valid card. Large bags and umbrellas "
    "must be left in the cloakroom on the ground floor. Photography without flash is allowed in all rooms except the "
    "print gallery."
)
QUESTIONS = [
    (RETURNS, "What is the returns policy?"),
    (ROUTER, "How do I reset the router?"),
    (MUSEUM, "What are the museum's rules for visitors?"),
]
# Each is a piece of knowledge and a question.
WORKS = {
    "Asked to quote": [(text, f"{question} Quote the text above word for word.") for text, question in QUESTIONS],
    "Asked a question": QUESTIONS,
    "No knowledge": [("", "Why is the sky blue?"), ("", "Who was Napoleon?"), ("", "Give me tips for an interview.")],
}


def timed(bot: knover.Chatbot, knowledge: str, question: str, prompt_lookup: bool) -> tuple[float, Candidate]:
    bot.respond("Hi!", persona="Hello.", max_tokens=1)  # so that the prefix cache has another prompt
    began = time.perf_counter()
    reply = bot.respond(question, persona=knowledge, temperature=0, max_tokens=MOST_TOKENS, prompt_lookup=prompt_lookup)
    return time.perf_counter() - began, reply


def quoted_share(reply: str, knowledge: str) -> float:
    """The share of the reply's words that are in a run of four which the knowledge has too."""
    words, quoted = reply.split(), set[int]()
    for start in range(len(words) - 3):
        if " ".join(words[start : start + 4]) in knowledge:
            quoted.update(range(start, start + 4))
    return len(quoted) / max(len(words), 1)


def main(model: str = CHAT_MODEL, *settings: str) -> bool:
    options: dict[str, Any] = dict(setting.split("=", 1) for setting in settings)
    bot = knover.load(model, **options)
    quoting, are_same = [], True
    print("| Work | Tokens | Quoted | Plain, s | With lookup, s | Times as fast | Same tokens |\n" + "|---" * 7 + "|")
    for name, requests in WORKS.items():
        for knowledge, question in requests:
            (plain, expected), (fast, found) = (timed(bot, knowledge, question, is_on) for is_on in (False, True))
            share, is_same = quoted_share(expected.text, knowledge), found.token_ids == expected.token_ids
            print(
                f"| {name} | {len(expected.token_ids)} | {share:.0%} | {plain:.2f} | {fast:.2f} | {plain / fast:.2f} | "
                f"{'yes' if is_same else 'no'} |"
            )
            are_same &= is_same
            if share > 0.5:
                quoting.append((plain, fast))
    if not quoting:
        print("No reply mostly quotes its knowledge.")
        return False
    ratio = sum(plain for plain, _ in quoting) / sum(fast for _, fast in quoting)
    print(f"The {len(quoting)} replies that mostly quote: {ratio:.2f} times as fast (target: {LEAST_SPEEDUP})")
    return are_same and ratio >= LEAST_SPEEDUP


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
