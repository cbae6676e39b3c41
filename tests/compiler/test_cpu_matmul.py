import numpy as np
import pytest
import tensorflow as tf

from tf_crossdev.compiler import cpu_matmul


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(3, 256, 512), (64, 300, 700), (5, 1024, 1030), (260, 1024, 1024)],
)
def test_each_form_of_a_product_equals_numpys(rows, depth, columns, transposed, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "intra_op_threads", lambda: 1)
    monkeypatch.setattr(cpu_matmul._tf, "uses_onednn", lambda: False)
    rng = np.random.default_rng(0)
    x, weight = (
        rng.normal(size=shape).astype("float32") for shape in [(rows, depth), (depth, columns)]
    )
    product = cpu_matmul.product(
        tf.constant(x), tf.constant(weight.T if transposed else weight), transposed, rows
    )
    np.testing.assert_allclose(product, x @ weight, atol=1e-3)
