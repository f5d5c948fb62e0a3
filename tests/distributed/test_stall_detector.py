from framework.distributed.activity import For, Status, Wait
from framework.distributed.stall_detector import StallDetector

HOSTS = [f"node{rank // 8}" for rank in range(64)]
IDLE = Status(working=False, waits=[Wait(For.ALL, "for the other ranks")])


def verdict(status_of):
    """The first cause among 64 ranks with a limit of 10 s, and its second. A status of None is a missed beat."""
    detector = StallDetector(range(64), HOSTS, 10)
    for second in range(100):
        for rank in range(64):
            if status := status_of(rank, second):
                detector.hear(rank, status)
        if cause := detector.tick(1):
            return second + 1, cause.text
    return None


def test_one_rank_that_works_or_progresses_keeps_all_alive():
    assert verdict(lambda rank, second: Status() if rank == 63 else IDLE) is None
    assert verdict(lambda rank, second: IDLE._replace(progress=second if rank == 63 else 0)) is None
    assert verdict(lambda rank, second: Status(transfer=1 + second // 8)) is None


def test_silence_is_blamed_for_the_stall_that_it_causes():
    second, text = verdict(lambda rank, second: None if rank in (8, 9, 63) and second > 2 else IDLE)
    assert second == 12 and "from ranks 8, 9 (node1) and rank 63 (node7) for 10 s" in text


def test_a_stall_starts_with_the_rank_that_is_missed_and_is_kept_short():
    def status_of(rank, second):
        return Status(False, waits=[Wait(For.PEERS, "for the next", [rank + 1])]) if rank < 40 else IDLE

    second, text = verdict(status_of)
    _, first, *rest = text.splitlines()
    assert (second, first) == (10, "  rank 40 (node5) waits for the other ranks")
    assert len(rest) == 6 and rest[-1] == "  and 58 more ranks wait"


def test_work_does_not_excuse_a_transfer_that_hangs():
    hung = Status(transfer=7, waits=[Wait(For.TRANSFER, "for data")])
    second, text = verdict(lambda rank, second: hung if rank == 20 else Status() if rank == 0 else IDLE)
    assert second == 10 and text.splitlines()[1] == "  rank 20 (node2) waits for data"


def test_a_pause_of_the_judge_is_not_silence_of_the_others():
    assert StallDetector(range(64), HOSTS, 10).tick(3600) is None
