"""The words of the recall task. The bundled model was trained on exactly these, and knows no others."""

import random
from typing import Any

type Message = dict[str, Any]

NAMES = """otter badger falcon heron lynx marten newt osprey puffin quail raven salmon tapir urchin
viper walrus yak zebra bison camel dingo eagle ferret gecko hyena ibis jackal koala lemur moose
ocelot panda rabbit sloth tiger vole wombat alpaca beaver cobra dolphin egret finch goose hare
iguana jaguar kestrel llama mole owl parrot robin seal toad weasel wolf crane bear fox swan trout
moth whale""".split()  # noqa: SIM905

LOOKUP_TOOL = {
    "type": "function",
    "function": {
        "name": "lookup",
        "description": "Find the code for a name that is not in the notes.",
        "parameters": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
    },
}


def code(rng: random.Random) -> str:
    return f"{rng.randrange(1000):03d}"


def notes(rng: random.Random, count: int) -> dict[str, str]:
    """`count` different names, each with a three-digit code."""
    return {name: code(rng) for name in rng.sample(NAMES, count)}


def system_message(facts: dict[str, str]) -> Message:
    return {"role": "system", "content": "Notes:" + "".join(f" {n} {c}." for n, c in facts.items())}


def question(name: str) -> Message:
    return {"role": "user", "content": f"What is the code for {name}?"}


def answer(name: str, value: str) -> Message:
    return {"role": "assistant", "content": f"It is {name} {value}."}


def lookup_request(name: str) -> Message:
    return {"role": "user", "content": f"Look up {name}."}


def lookup_result(name: str, found: str) -> Message:
    return {"role": "tool", "content": f"Found {name} {found}."}
