"""What a checkpoint asks of one rank among 512. benchmarks/ has the times."""

import os

import pytest
from support import ROOT


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's record of peak memory")
@pytest.mark.sweep
def test_a_rank_reads_and_hears_only_what_it_needs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from simulated_ranks import OTHER, measure

    coordinator, other = measure(512, 80, "forkserver")
    assert coordinator["load"].is_restored and other["load"].is_restored
    assert sorted(other["load"].opened) == ["rank0", f"rank{OTHER}"], "the first has the optimizer's step counts"
    assert other["save"].received_bytes + other["load"].received_bytes < 4096
    assert max(each.added_bytes for each in other.values()) < 300 * 2**20 and other["save"].manifest_bytes < 2**20
