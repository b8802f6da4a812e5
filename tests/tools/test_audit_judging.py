"""How an answer is judged, against a cold engine made of a table of logprobs."""

import math

import pytest

from hybridserve.sampling_params import SamplingParams
from hybridserve.tools.audit.cases import Answer, Attempt, Kind
from hybridserve.tools.audit.judge import Tolerance, distance, judge
from hybridserve.tools.audit.report import KindTotals, Report

CLEAR, CLOSE = {1: -0.1, 2: -3.0, 3: -5.0}, {1: -0.70, 2: -0.72, 3: -5.0}
FLOAT32, BFLOAT16 = Tolerance("float32"), Tolerance("bfloat16", noise=0.02)


class TableCold:
    """Greedy. Chunking it differently moves every logprob by `noise`."""

    def __init__(self, *places, noise=0.0):
        self.places, self.noise = places, noise

    def answer(self, attempt, start=0):
        places = list(self.places[start:])
        return Answer([max(place, key=place.get) for place in places], places)

    def rechunked(self, attempt, share, start=0):
        return Answer([], [moved(place, self.noise) for place in self.places[start:]])

    def pick(self, attempt, position, bias):
        place = self.places[position]
        return max(place, key=lambda token: place[token] + bias.get(token, 0))


def moved(place, by):
    return {token: logprob - by for token, logprob in place.items()}


def verdict(tokens, logprobs, cold, tolerance):
    attempt = Attempt(0, [5], SamplingParams(max_tokens=len(cold.places)), Answer(tokens, logprobs), 1)
    return judge(attempt, cold, tolerance)


def test_float32_allows_a_thousandth_and_no_other_token():
    assert not verdict([1], [moved(CLEAR, 9e-4)], TableCold(CLEAR), FLOAT32).fault
    assert verdict([1], [moved(CLEAR, 2e-3)], TableCold(CLEAR, noise=1), FLOAT32).fault
    assert verdict([2], [CLOSE], TableCold(CLOSE), FLOAT32).fault


def test_only_a_near_tie_may_flip():
    assert verdict([2, 1], [CLOSE, CLEAR], TableCold(CLOSE, CLEAR), BFLOAT16) == (0, 1, None)
    assert "is 2, and cold it is 1" in verdict([2], [CLEAR], TableCold(CLEAR), BFLOAT16).fault


def test_tokens_after_a_tie_are_still_checked():
    assert "at token 1" in verdict([2, 1], [CLOSE, moved(CLEAR, 1)], TableCold(CLOSE, CLEAR), BFLOAT16).fault


def test_a_large_error_passes_only_where_the_cold_engine_is_as_noisy():
    assert not verdict([1], [moved(CLEAR, 0.5)], TableCold(CLEAR, noise=0.3), BFLOAT16).fault
    assert verdict([1], [moved(CLEAR, 0.5)], TableCold(CLEAR, noise=0.03), BFLOAT16).fault


@pytest.mark.parametrize("length", [0, 1, 3])
def test_a_reply_of_another_length_is_a_fault(length):
    assert verdict([1] * length, [CLEAR] * length, TableCold(CLEAR, CLEAR), BFLOAT16).fault


def test_distance_counts_nan_and_tokens_that_one_list_lacks():
    assert distance(CLEAR, CLEAR | {2: math.nan}) == math.inf
    assert distance(CLEAR, {7: -0.1, 8: -3.0, 9: -5.0}) == pytest.approx(2.9)
    assert distance(CLEAR | {8: -20.0}, CLEAR | {9: -30.0}) == 0, "two rare samples show nothing"


def test_noise_that_would_hide_a_lost_token_is_no_pass():
    report = Report(
        {Kind.PAGES: KindTotals(requests=5)}, Tolerance("bfloat16", noise=1, controls=(0.5, 1.0, 4.0))
    )
    assert "INCONCLUSIVE" in report.text() and "catches 1 of 3" in report.text()


def test_drafts_must_be_both_accepted_and_rejected():
    rows = {Kind.PAGES: KindTotals(requests=5, accepted=3), Kind.CHATS: KindTotals(requests=5, rejected=3)}
    report = Report(rows, FLOAT32, speculates=True)
    assert [report.gaps(kind) for kind in rows] == [["no draft rejected"], ["no draft accepted"]]
