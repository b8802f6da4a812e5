import re

from scripts import write_performance_doc
from scripts.write_options_doc import PAGE, updated


def test_the_options_page_matches_the_definitions():
    page = PAGE.read_text()
    assert "| `max_num_seqs` |" in page and "| `top_p` |" in page
    assert page == updated(page), "run: python -m scripts.write_options_doc"


def test_the_performance_page_has_every_benchmarks_figures():
    blocks = re.findall(r"<!-- (\S+) -->(.*?)<!-- end -->", write_performance_doc.PAGE.read_text(), re.DOTALL)
    commands = {name: re.findall(r"From `python -m (.+?)`", body) for name, body in blocks}
    assert commands == {name: [command] for name, command in write_performance_doc.SECTIONS.items()}
