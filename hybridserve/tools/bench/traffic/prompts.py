"""The conversations of a run, in words so common that a real tokenizer gives each one token."""

import dataclasses
import random

from hybridserve.tools.bench.traffic.options import TrafficOptions

_WORDS = """air area art back bank bed bird blue boat body book box boy bread bridge car case cat chair child
city class cloud cold color corn cup dark day desk dog door earth east edge egg end eye face fact farm field
fire fish floor food foot forest friend fruit game garden girl glass gold grass green ground group hair hand
head heart heat hill home horse hour house ice idea iron island job key king lake land law leaf letter life
light line list map market milk mind money month moon morning music name night north note number oil order
page paper park part path place plan plant point power rain red ring river road rock room rule salt sand
school sea seed ship shop side sign sky snow song sound south space spring star state step stone story
street summer sun table team time town train tree voice wall water wave week west wheel wind window winter
wood word work world year""".split()  # noqa: SIM905


@dataclasses.dataclass(frozen=True)
class Conversation:
    """Each of `turns` is sent once the one before has its reply, together with all that came before."""

    system: str | None
    turns: list[str]
    start: float
    """In seconds from the start of the run."""


def conversations(options: TrafficOptions, requests: int, rng: random.Random) -> list[Conversation]:
    system = None if options.traffic == "random" else _words(options.prefix_len, rng)
    length = options.turns if options.traffic == "agent" else 1
    turns = [_words(options.input_len, rng) for _ in range(requests)]
    made, start = [], 0.0
    for first in range(0, requests, length):
        made.append(Conversation(system, turns[first : first + length], start))
        if options.request_rate:
            start += rng.expovariate(options.request_rate / length)
    return made


def _words(count: int, rng: random.Random) -> str:
    return " ".join(rng.choices(_WORDS, k=count))
