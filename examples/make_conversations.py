"""Writes conversations.jsonl, a small made-up data set for `experiment=modes`.

Four kinds of travel guide answer the same questions, and no row says which one it was. A language model
wrote the grammar below, and the advice means nothing.
"""

import json
import random
import re
from pathlib import Path

# Alternatives are split by |. <name> stands for another rule, and {town} for the question's town.
GRAMMAR = {
    "town": "Lisbon|Oslo|Kyoto|Dublin|Naples|Prague|Lima|Cairo|Sydney|Boston|Vienna|Istanbul|Seoul|Nairobi"
    "|Porto|Krakow|Havana|Athens|Hanoi|Toronto",
    "question": "What should I do in {town}?|How do I spend a day in {town}?|Any tips for {town}?"
    "|Plan my trip to {town}.|I have one day in {town}.",
    "answer": "<plan>|<asking>|<cheering>|<warning>",
    "plan": "1. <Visit> the <spot>.\n2. Eat <dish> for lunch.\n3. <Visit> the <spot>.",
    "asking": "Do you <like> <hobby> or <hobby>? And how <much>?",
    "cheering": "Oh, you will love {town}! The <spot> is <great>, and the <dish> is <great>!",
    "warning": "Be careful: the <spot> is <bad>, so <care>. Never <risk>.",
    "Visit": "Visit|Walk to|See",
    "spot": "market|castle|park|museum|old town|harbour",
    "dish": "fish|soup|cake|bread",
    "like": "prefer|like|enjoy",
    "hobby": "art|food|history|nature|music|shopping",
    "much": "long will you stay|much can you spend|far can you walk",
    "great": "wonderful|amazing|lovely|a dream",
    "bad": "crowded|expensive|often closed",
    "care": "go early|book ahead|check the hours",
    "risk": "leave your bag alone|carry much cash|trust the weather",
}


def expand(rule: str, rng: random.Random) -> str:
    return re.sub(r"<(\w+)>", lambda name: expand(name[1], rng), rng.choice(GRAMMAR[rule].split("|")))


def conversation(rng: random.Random) -> list[dict[str, str]]:
    town = expand("town", rng)
    return [
        {"role": "user", "content": expand("question", rng).format(town=town)},
        {"role": "assistant", "content": expand("answer", rng).format(town=town)},
    ]


if __name__ == "__main__":
    rng = random.Random(0)
    lines = [json.dumps({"messages": conversation(rng)}) + "\n" for _ in range(600)]
    Path(__file__).with_name("conversations.jsonl").write_text("".join(lines))
