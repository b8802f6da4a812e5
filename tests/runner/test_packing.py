"""Commits run in batches, and must act as if they ran in order."""

from hybridserve.runner.packing import pack_commits


def batches(commits):
    return [[tuple(row) for row in batch.T.tolist() if row[-1]] for batch in pack_commits(commits)]


def test_a_commit_waits_for_one_that_shares_a_slot():
    commits = [(1, 2, 1), (3, 3, 2), (1, 1, 3), (4, 5, 1), (6, 4, 1)]
    assert batches(commits) == [commits[:2], commits[2:4], commits[4:]]


def test_independent_commits_fill_their_batches():
    assert [len(batch) for batch in batches([(slot, slot, 1) for slot in range(19)])] == [8, 8, 3]
