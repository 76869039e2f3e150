"""Model-written development sets for the search's weights, so that no public test set is used to choose them.

One is a made-up shop whose products all have the same FAQ topics, and the other asks about this project's docs.
"""
# ruff: noqa: E501

import random
from typing import Any, NamedTuple


class Case(NamedTuple):
    kind: str
    turns: list[str]
    """They alternate, and end with the user's."""
    document_ids: list[str]
    """Empty if no passage should be used."""


# fmt: off
_LINES = [
    "Aero", "Aero Mini", "Aero Max", "Brisk", "Brisk Pro", "Kestrel", "Morning Star", "Blue Ridge", "Good Day",
    "Tornado 300", "Tornado 500", "Zephyrine", "Northwind", "Little Chef", "Sunflower", "Quiet One", "Vantaggio",
    "Stonebridge", "Home & Hearth", "Fjordline", "Copper Leaf", "Silver Leaf", "Baker's Friend", "Okinaro", "Easy",
    "Marigold", "Riverside Classic", "Summit", "Lumière", "Everbright",
]
_KINDS = ["Kettle", "Blender", "Toaster", "Air Fryer", "Coffee Maker", "Stand Mixer"]
# For each topic: two entries, of which a product has one, and then three ways to ask for it.
_TOPICS = {
    "warranty": ("How long is the warranty? {name} is covered for two years.", "Is there a guarantee on {name}? Yes, faults are repaired free for 12 months.",
        "what if it breaks after a few months", "does it come with a warranty", "how long is it guaranteed for"),
    "dishwasher": ("Can the parts go in the dishwasher? Yes, on the top rack.", "How do I clean {name}? Wash it by hand with warm soapy water.",
        "is it dishwasher safe", "is it easy to wash", "what's the best way of cleaning that one"),
    "noise": ("Is {name} loud? It runs at about 55 decibels.", "How much noise does it make? It is quieter than a conversation.",
        "will it wake up the baby", "is it noisy", "how loud does that get"),
    "cord": ("How long is the power cord? The cord is 90 cm.", "What is the cable length of {name}? One metre.",
        "will the lead reach my socket", "how long is the cable", "does it have a long cord"),
    "colour": ("What colours does {name} come in? Black, white and red.", "Are there other colours? Only brushed steel is available.",
        "can i get it in red", "what colors are there", "do you have a white one"),
    "weight": ("How much does it weigh? 1.8 kg.", "Is {name} heavy? It weighs 3 kilograms.",
        "is it light enough to carry", "what's the weight", "how heavy is that"),
    "timer": ("Does {name} have a timer? Yes, it can be set up to 24 hours ahead.", "Can I schedule it? No, there is no timer.",
        "can i program it to start in the morning", "is there a timer on it", "can it be set to start later"),
    "voltage": ("Can I use {name} abroad? It works on 220 to 240 volts only.", "What voltage does it need? It is dual voltage.",
        "would it work in america", "does it run on 110 volts", "can i take it overseas"),
    "price": ("What does {name} cost? The price is 49 euros.", "How much is it? It sells for 85 euros.",
        "how much is that one", "is it expensive", "what's the price"),
    "plastic": ("Is it free of BPA? Yes, no plastic touches the food.", "What is {name} made of? Stainless steel and glass.",
        "does it have any plastic in it", "what material is it", "is it bpa free"),
    "children": ("Is {name} safe for children? It has a child lock.", "Can kids use it? Only with an adult.",
        "could my son use it on his own", "is there a child lock", "is it kid friendly"),
    "spares": ("Can I buy spare parts? Yes, from our website.", "Are replacement parts sold for {name}? Lids and seals are.",
        "where would i get a new lid", "do you sell spares for it", "can i get replacement parts"),
}
_POLICIES = {
    "Returns": ("You can send any order back within 30 days for a full refund.", "can i return an order and get my money back"),
    "Delivery": ("Orders ship in two working days, and shipping is free above 50 euros.", "how long does shipping take"),
    "Payment": ("We accept credit cards, PayPal and bank transfer.", "can i pay with paypal"),
    "Opening hours": ("Our showroom is open from 9 to 6, Monday to Saturday.", "when is your showroom open"),
}
_FILLER = [
    ("Sounds good. Is it in stock?", "Yes, we have a few left."), ("Okay, let me write that down.", "Take your time."),
    ("It's a present for my sister.", "That is a good choice for a gift."), ("What's the item number?", "It is 4 4 1 7."),
]
_SPOKEN = ["{}", "{}", "okay great and uh {}", "oh that sounds good umm do you happen to know {}", "perfect thanks one more thing {} by any chance"]
_OFF_TOPIC = [
    "Hi!", "Thanks, that's all.", "How are you today?", "Tell me a joke.", "What is the capital of Peru?", "Goodbye",
    "I love hiking in the mountains.", "Who wrote Hamlet?", "ok", "Will it rain tomorrow?", "My cat is asleep on the sofa.",
]
_ABOUT_THE_DOCS = [
    ("question", ["How do I install knover?"], "install.md README.md"),
    ("question", ["How can I resume a training run that was interrupted?"], "training.md usage.md"),
    ("question", ["what does max_nonfinite_steps do"], "options.md training.md"),
    ("question", ["Can I train on several machines?"], "distributed.md"),
    ("question", ["How do I run my model in Ollama?"], "export.md"),
    ("question", ["My data is in an Excel sheet. Will that work?"], "files.md data.md"),
    ("question", ["I keep running out of memory"], "memory.md gpus.md training.md"),
    ("question", ["How do I tell whether one model is really better than another?"], "evaluation.md"),
    ("question", ["Can it learn from thumbs up and thumbs down?"], "preferences.md data.md"),
    ("question", ["Does it read Axolotl configs?"], "yaml.md yaml-keys.md"),
    ("follow-up", ["Tell me about training a classifier.", "It gives a dialogue one label.", "Which metrics do I get?"], "classification.md"),
    ("follow-up", ["What is DPO?", "A way to learn from pairs of replies.", "What must the data look like?"], "preferences.md"),
    ("follow-up", ["I want to export to GGUF.", "That is supported.", "Which models does that work for?"], "export.md"),
    ("follow-up", ["Is there a mixture of experts?", "Yes.", "Nice.", "Anything else?", "How is the load balanced?"], "experts.md"),
    ("follow-up", ["I'd like to use the server.", "Sure.", "How do I protect it with a key?"], "server.md"),
    ("follow-up", ["I'm using the Python API.", "Good.", "How do I stream?"], "python.md"),
    ("follow-up", ["Let's talk about the ONNX export.", "All right.", "What are its inputs?"], "onnx.md"),
    ("follow-up", ["How do chat templates work?", "They format the turns.", "What if my model has none?"], "chat-templates.md pretrained.md"),
    ("new subject", ["What is DPO?", "A way to learn from pairs of replies.", "How do I install knover?"], "install.md README.md"),
    ("new subject", ["Tell me about the ONNX export.", "It writes a graph.", "Can I train on several machines?"], "distributed.md"),
    ("new subject", ["Is there a mixture of experts?", "Yes.", "How do I undo a turn in the terminal chat?"], "chat.md"),
    ("new subject", ["How do chat templates work?", "They format the turns.", "How is BLEU computed?"], "evaluation.md"),
]
# fmt: on


def shop_entries(num_products: int = 70) -> list[dict[str, Any]]:
    rng = random.Random(0)
    pairs = [(line, kind) for line in _LINES for kind in _KINDS]
    rng.shuffle(pairs)
    entries = [{"id": title, "title": title, "text": text} for title, (text, _) in _POLICIES.items()]
    for line, kind in pairs[:num_products]:
        name = f"{line} {kind}"
        for topic in rng.sample(list(_TOPICS), 10):
            text = _TOPICS[topic][rng.randrange(2)].format(name=f"the {name}")
            entries.append({"id": f"{name}/{topic}", "title": name, "text": text[0].upper() + text[1:]})
    return entries


def shop_cases(entries: list[dict[str, Any]], count: int, seed: int = 1) -> list[Case]:
    rng = random.Random(seed)
    products = [entry for entry in entries if "/" in entry["id"]]
    names = sorted({entry["title"] for entry in products})
    kinds = ("named", "far back", "changed", "misspelt", "shortened", "in the question", "same question", "policy")
    cases = []
    for number in range(count):
        kind, entry = kinds[number % len(kinds)], rng.choice(products)
        name, topic = entry["id"].split("/")
        question = rng.choice(_SPOKEN).format(rng.choice(_TOPICS[topic][2:]))
        other = rng.choice([other for other in names if other != name])
        said = {"misspelt": _misspelt(name, rng), "shortened": _shortened(name, names)}.get(kind, name)
        turns, wanted = [], entry["id"]
        if kind in ("changed", "in the question", "same question"):
            asked = question if kind == "same question" else rng.choice(rng.choice(list(_TOPICS.values()))[2:])
            turns += [f"I was looking at the {other}, {asked}", f"Let me check the {other} for you. Yes."]
        if kind == "in the question":
            question = f"and the {said}, {question}"
        elif kind == "same question":
            question = f"what about the {said}"
        elif kind == "misspelt" or rng.random() < 0.3:
            turns += [f"a friend of mine has the {said.lower()} and i'm thinking of getting it", "It is very popular."]
        else:
            turns += ["I need something good for a small kitchen.", f"Then I would suggest the {said}."]
        if kind not in ("in the question", "same question"):
            for exchange in rng.sample(_FILLER, 4 if kind == "far back" else rng.randrange(2)):
                turns += exchange
            if rng.random() < 0.5:
                turns += [rng.choice(_TOPICS[rng.choice([key for key in _TOPICS if key != topic])][2:]), "Yes, it is."]
        if kind == "policy":
            wanted = rng.choice(list(_POLICIES))
            question = rng.choice(_SPOKEN).format(_POLICIES[wanted][1])
        cases.append(Case(kind, [*turns, question], [wanted]))
    return cases + _off_topic(["What do you suggest?", f"The {names[0]}."])


def docs_cases() -> list[Case]:
    cases = [Case(kind, turns, files.split()) for kind, turns, files in _ABOUT_THE_DOCS]
    return cases + _off_topic(["What is DPO?", "A way to learn from pairs of replies."])


def _off_topic(before: list[str]) -> list[Case]:
    return [Case("off topic", [*turns, text], []) for text in _OFF_TOPIC for turns in ([], before)]


def _misspelt(name: str, rng: random.Random) -> str:
    """The longest word loses a letter, gets another, or is split in two."""
    word = max(name.split()[:-1], key=len)
    place = rng.randrange(1, len(word))
    return name.replace(word, word[:place] + rng.choice(["", "e", " " + word[place]]) + word[place + 1 :])


def _shortened(name: str, names: list[str]) -> str:
    """Without the kind of product, if that leaves no doubt."""
    line = next(name.removesuffix(f" {kind}") for kind in _KINDS if name.endswith(kind))
    return line if sum(other.startswith(line) for other in names) == 1 else name
