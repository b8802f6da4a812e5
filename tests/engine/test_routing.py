"""Which rank a request goes to, with no model."""

from hybridserve.cache.allocation import SnapshotHints
from hybridserve.cache.coordinator import CacheLayout, Coordinator
from hybridserve.engine.request import Sequence
from hybridserve.engine.scheduler import Scheduler, choose_rank
from hybridserve.runner.batch import Sampling, StepResult

PAGE = 16


def ranks_of(count):
    return [Scheduler(Coordinator(CacheLayout(64, PAGE, 0)), 4, 256) for _ in range(count)]


def send(ranks, tokens):
    """Returns the rank that took it."""
    sampling = Sampling(prompt_length=len(tokens), max_length=len(tokens) + 1)
    sequence = Sequence(
        "", list(tokens), sampling, ranks[0].coordinator.marks_for(len(tokens), SnapshotHints())
    )
    rank = choose_rank(ranks, sequence)
    rank.add(sequence)
    return ranks.index(rank)


def serve(ranks, tokens):
    index = send(ranks, tokens)
    step = ranks[index].schedule()
    ranks[index].complete(
        step, StepResult({row.request_slot: [0] for row in step.batch.prefills}, {}, {}, {})
    )
    return index


def test_a_request_goes_to_the_rank_that_holds_most_of_it():
    ranks = ranks_of(3)
    for rank, length in zip(ranks, (20, 40, 30), strict=True):
        serve([rank], range(length))
    assert send(ranks, range(50)) == 1


def test_prompts_that_share_under_a_page_fill_every_ranks_memory():
    ranks = ranks_of(4)
    assert sorted(serve(ranks, [1] * (PAGE - 1) + [n + 2] * 30) for n in range(4)) == [0, 1, 2, 3]


def test_an_overloaded_rank_is_passed_over():
    ranks = ranks_of(4)
    holder = serve(ranks, range(40))
    chosen = [send(ranks, [*range(40), n]) for n in range(200)]
    assert set(chosen[:8]) == {holder}
    assert min(rank.load for rank in ranks) > 40
