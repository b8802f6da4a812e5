from scripts.write_options_doc import PAGE, updated


def test_the_options_page_matches_the_definitions():
    page = PAGE.read_text()
    assert "| `max_num_seqs` |" in page and "| `top_p` |" in page
    assert page == updated(page), "run: python -m scripts.write_options_doc"
