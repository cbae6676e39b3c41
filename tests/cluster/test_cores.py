import os

from hypothesis import given
from hypothesis import strategies as st

from tf_crossdev.launching import cores


@given(st.integers(1, 35), st.integers(1, 2), st.integers(1, 64))
def test_workers_get_equal_and_separate_shares_of_whole_cores(count, threads, workers):
    all_cores = [range(first, count * threads, count) for first in range(count)]
    shares = [cores.share_of(all_cores, index, workers) for index in range(workers)]
    assert len({len(share) for share in shares}) == 1
    if workers <= count * threads:
        assert len({cpu for share in shares for cpu in share}) == workers * len(shares[0])
    if workers <= count:
        assert {len({cpu % count for cpu in share}) for share in shares} == {count // workers}
        assert len(shares[0]) == count // workers * threads


def test_cpus_that_are_one_core_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    for cpu in range(8):
        (folder := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (folder / "physical_package_id").write_text(f"{cpu % 2}\n")
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert cores.cores(str(tmp_path)) == [[0, 4], [2, 6], [1, 5], [3, 7]]
    assert cores.cores(str(tmp_path / "nothing")) == [[cpu] for cpu in range(8)]


def test_threads_follow_a_containers_quota(monkeypatch):
    monkeypatch.setattr(cores, "cores", lambda: [[cpu] for cpu in range(64)])
    monkeypatch.setattr(cores.loky, "cpu_count", lambda: 4)
    assert [cores.threads_for(count) for count in (1, 2, 8)] == [4, 2, 1]
