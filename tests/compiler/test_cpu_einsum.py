import random

import numpy as np
import pytest
import tensorflow as tf

from tf_crossdev.compiler import cpu_einsum


def compared(equation, sizes):
    """Returns whether the faster form applies."""
    terms, rng = equation.split("->")[0].split(","), np.random.default_rng(0)
    x, y = (rng.normal(size=[sizes[label] for label in term]).astype("float32") for term in terms)
    if (made := cpu_einsum.product(equation, tf.constant(x), tf.constant(y))) is not None:
        np.testing.assert_allclose(made, np.einsum(equation, x, y), atol=1e-4)
        assert made.shape == np.einsum(equation, x, y).shape
    return made is not None


@pytest.mark.parametrize(
    "equation", ["btnh,bsnh->bnts", "bnts,bsnh->btnh", "btnh,bnts->bsnh", "bnts,btnh->bsnh"]
)
def test_the_products_of_attention_take_the_faster_form(equation):
    assert compared(equation, {"b": 2, "t": 16, "s": 17, "n": 3, "h": 18})


def test_drawn_equations_equal_numpys_or_are_left_alone(monkeypatch):
    monkeypatch.setattr(cpu_einsum, "_LEAST_WIDTH", 1)
    draw, taken = random.Random(0), 0
    for _ in range(3000):
        terms = ["", "", ""]
        for label in "cdefgh"[: draw.randint(1, 6)]:
            for i in draw.choice([(0, 1), (0, 2), (1, 2)] * 3 + [(0, 1, 2), (0,), (1, 1, 2)]):
                terms[i] += label
        left, right, result = ("b" + "".join(draw.sample(x, len(x))) for x in terms)
        taken += compared(f"{left},{right}->{result}", {x: draw.randint(1, 3) for x in "bcdefgh"})
    assert taken > 100
