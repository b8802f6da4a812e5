"""`hybridserve demo`: a short conversation with the bundled model."""

import time
from typing import Any

from hybridserve.cli.chat import reuse_of
from hybridserve.cli.flags import with_flags
from hybridserve.evals.suites.recall_notes import question, system_message
from hybridserve.options import EngineOptions
from hybridserve.sampling_params import SamplingParams
from hybridserve.utils.console import log

NOTES = {"otter": 482, "heron": 907, "lynx": 311, "puffin": 564, "badger": 128, "raven": 750, "yak": 236}
ASKED = "heron", "yak", "otter", "puffin"


# One request slot and small steps leave two programs to compile.
@with_flags("engine", EngineOptions, max_num_seqs=1, max_num_batched_tokens=16)
def demo(*, engine: dict[str, Any]) -> None:
    """Hold a short conversation with a bundled 1 MB hybrid that recalls notes from its prompt."""
    from hybridserve.llm import LLM

    messages = [system_message({name: str(code) for name, code in NOTES.items()})]
    params = SamplingParams(temperature=0, max_tokens=48)
    with LLM("demo", **engine) as llm:
        log.info("Compiling. Later runs read the programs back from disk.")
        llm.chat([*messages, question(ASKED[0])], params)
        llm.reset_prefix_cache()

        print(f"\nsystem     {messages[0]['content']}")
        for name in ASKED:
            messages.append(question(name))
            start = time.perf_counter()
            (output,) = llm.chat(messages, params)
            elapsed = time.perf_counter() - start
            messages.append(output.outputs[0].message)
            print(f"\nuser       {messages[-2]['content']}\nassistant  {messages[-1]['content']}")
            print(f"           [{reuse_of(output)}, {1000 * elapsed:.0f} ms]")
