"""Parsing and rendering a reply take work in proportion to its length."""

import sys

import pytest

from scripts.bench_parsing import REPLIES, serve


def work(reply, length, *, stream):
    """Counts calls, and the characters and tokens that are copied or decoded."""
    count = 0

    def tally(frame, event, argument):
        nonlocal count
        count += 1
        name = frame.f_code.co_name
        if (
            event == "return"
            and name in ("feed", "_recall")
            and hasattr(frame.f_locals.get("self"), "_earlier")
        ):
            cursor = frame.f_locals["self"]
            if cursor._text is not copied[0]:
                copied[0] = cursor._text
                count += len(cursor._text)
        elif (
            event == "return"
            and name in ("since", "decode", "__getitem__")
            and isinstance(argument, str | list)
        ):
            count += len(argument)

    text, copied, before = reply.text(length), [""], sys.getprofile()
    sys.setprofile(tally)
    try:
        serve(reply.syntax, text, stream=stream)
    finally:
        sys.setprofile(before)
    return count


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", REPLIES)
def test_work_grows_no_faster_than_the_reply(name, stream):
    serve(REPLIES[name].syntax, REPLIES[name].text(100), stream=stream)  # fills the caches
    short, long = (work(REPLIES[name], length, stream=stream) for length in (1500, 6000))
    assert long < 4.5 * short


@pytest.mark.parametrize("name", [name for name in REPLIES if name.startswith("A file")])
def test_an_argument_of_a_megabyte_is_read_whole(name):
    text = REPLIES[name].text(1_000_000)
    (call,) = serve(REPLIES[name].syntax, text, stream=False).tool_calls
    assert call.arguments.count(r"    print(\"a < b\")\n") == text.count("print") and call.arguments.endswith(
        '"}'
    )
