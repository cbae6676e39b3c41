from hypothesis import given
from hypothesis import strategies as st

from tf_crossdev.cluster.elastic.quorum import has_quorum

FATES = ["left", "right", "dead", "dead for left", "dead for right", "dead for both"]


@given(st.lists(st.sampled_from(FATES), min_size=1, max_size=9))
def test_two_sides_never_both_go_on_whichever_deaths_each_knows_of(fates):
    def goes_on(side):
        present = [i for i, fate in enumerate(fates) if fate == side]
        gone = [i for i, fate in enumerate(fates) if fate in (f"dead for {side}", "dead for both")]
        return has_quorum(range(len(fates)), present, gone)

    assert not (goes_on("left") and goes_on("right"))
    if set(fates) <= {"left", "right", "dead for both"} and set(fates) != {"dead for both"}:
        assert goes_on("left") or goes_on("right")


def test_the_majority_goes_on_or_else_the_half_with_the_lowest_rank():
    assert has_quorum("abc", "bc", "") and not has_quorum("abc", "a", "")
    assert has_quorum("abcd", "ad", "") and not has_quorum("abcd", "bc", "")
    assert has_quorum("abcd", "d", "abc") and has_quorum("abc", "b", "a")
