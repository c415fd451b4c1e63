"""Generated support tickets, as multi-question records with one question of each type."""

import json
import random
from pathlib import Path

TICKETS = 600
TEAMS = {
    "billing": ["I was charged twice for the {}", "the invoice for my {} is wrong", "I paid too much for the {}"],
    "shipping": ["my {} has not arrived", "the parcel with my {} is lost", "the courier never delivered the {}"],
    "repairs": ["my {} is broken", "the {} stopped working", "there is a crack in the {}"],
    "account": ["I cannot log in to register the {}", "my password for the {} app fails"],
}
ITEMS = ["lamp", "kettle", "bicycle", "printer", "camera", "tent", "keyboard", "radio", "blender", "drill"]
URGENCY = {"can wait": "There is no rush.", "this week": "Please reply within a week.", "right now": "This is urgent!"}
ASIDES = ["I ordered it in the spring.", "It was a present.", "I have written before.", "Thank you for your help."]


def write(folder: Path, scale: float, seed: int) -> None:
    rng = random.Random(seed)
    with (folder / "tickets.jsonl").open("w", encoding="utf-8") as out:
        for _ in range(max(3, round(TICKETS * scale))):
            team, level, refund = rng.choice(list(TEAMS)), rng.randrange(3), rng.random() < 0.4
            sentences = [
                f"Order {rng.randrange(10**5)}: {rng.choice(TEAMS[team]).format(rng.choice(ITEMS))}.",
                *rng.sample(ASIDES, rng.randrange(4)),
                *["I want my money back."] * refund,
                list(URGENCY.values())[level],
            ]
            questions = {
                "team": {"type": "choice", "instructions": "Which team should answer?", "criteria": list(TEAMS)},
                "urgency": {"type": "score", "instructions": "How soon is a reply needed?", "criteria": list(URGENCY)},
                "refund": {"type": "noul", "instructions": "The customer asks for a refund."},
            }
            expected = {"team": team, "urgency": level, "refund": refund}
            print(json.dumps({"state": " ".join(sentences), "questions": questions, "expected": expected}), file=out)
