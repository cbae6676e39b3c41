"""A quick sample. `make test-random` runs thousands, and `SEEDS=71:72` names others."""

import os

import pytest

from tests.keras import drawn_scripts
from tests.keras.parity import assert_equals_one_process

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:1").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_script_equals_one_process(seed):
    choices = drawn_scripts.choices(seed)
    print(choices)
    script, divided = drawn_scripts.script_for(choices), 0 if choices.mixes else 0.9
    assert_equals_one_process(script, (choices.workers, 1), 3e-4, 3e-5, divided)
