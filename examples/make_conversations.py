"""Writes conversations.jsonl, a small made-up data set for `experiment=chat_lora`.

A travel guide answers questions, in sentences drawn from the grammar below. A language model wrote the
grammar, and the advice means nothing. As in real text, a sentence can go on in several ways at most of its
words. No question gives those choices away, so a latent has something to carry.
"""

import json
import random
import re
from pathlib import Path

# Alternatives are split by |, and may be empty. <name> stands for another rule.
GRAMMAR = {
    "town": "Lisbon|Oslo|Kyoto|Dublin|Naples|Prague|Lima|Cairo|Sydney|Boston|Vienna|Istanbul",
    "question": "What should I do in <town>?|How do I spend a day in <town>?|Any tips for <town>?"
    "|Plan my trip to <town>.",
    "answer": "<first> <sight> <meal> <sight> <advice> <wish>",
    "first": "Start <when><more>.|You can start at <place><more>.|First, go to <place><more>.",
    "sight": "<Then> <go> to <place><more>.|You can <go> to <place><more>.|The <spot> is <nice><more>.",
    "meal": "<Then> eat <food><more>.|You can eat <food><more>.|The <dish> is <nice><more>.",
    "advice": "Bring <thing><also>.|You will need <thing><also>.|If it rains, bring <thing><also>.",
    "wish": "Enjoy your trip!|Have fun!|Enjoy!",
    "more": "|| <when>| near <place>|, and <do>",
    "also": "| and <thing>|, too",
    "Then": "Then|Later,|After that,",
    "go": "walk|go|take a bus",
    "do": "rest|take photos|look at <place>",
    "when": "at <hour>|in the morning|early",
    "hour": "8|9|noon",
    "place": "the <spot>|the old <spot>|a <spot>|your hotel",
    "spot": "market|castle|park|museum",
    "nice": "good|very good|a treat|not bad",
    "food": "<dish>|some <dish>|the <dish>|<dish> with bread",
    "dish": "fish|soup|cake",
    "thing": "a coat|a map|water|your camera",
}
WORDS = range(44, 51)  # of an answer, so that each conversation about fills a window of 96 tokens


def expand(rule: str, rng: random.Random) -> str:
    return re.sub(r"<(\w+)>", lambda name: expand(name[1], rng), rng.choice(GRAMMAR[rule].split("|")))


def conversation(rng: random.Random) -> list[dict[str, str]]:
    while len((answer := expand("answer", rng)).split()) not in WORDS:
        pass
    return [
        {"role": "system", "content": "You are a travel guide."},
        {"role": "user", "content": expand("question", rng)},
        {"role": "assistant", "content": answer},
    ]


if __name__ == "__main__":
    rng = random.Random(0)
    lines = [json.dumps({"messages": conversation(rng)}) + "\n" for _ in range(400)]
    Path(__file__).with_name("conversations.jsonl").write_text("".join(lines))
