"""Why `freeze` has two places. If one of these fails, JAX or Orbax may allow a single one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxquant as jq

W = np.float32([[1, 2], [3, 4]])


@pytest.mark.parametrize("leaf", [np.uint8(1), np.True_, jax.random.key(0)], ids=str)
def test_grad_takes_no_leaf_that_arithmetic_would_leave_alone(leaf):
    with pytest.raises(TypeError, match="grad requires real- or complex-valued inputs"):
        jax.grad(lambda tree: tree[0])((1.0, leaf))


def test_weight_decay_leaves_only_the_sign_of_a_float():
    optimizer = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0))

    def step(_, x):
        return optax.apply_updates(x, optimizer.update(0 * x, optimizer.init(x), x)[0])

    end = jax.lax.fori_loop(0, 300, step, jnp.float32([1, 1.5, 2**24, 3e38]))
    assert np.all(np.asarray(end) < 2.0**-124)


def test_orbax_stores_nothing_of_the_structure(tmp_path):
    saved, other = (jq.add_adapters(jq.quantize(w, "int8"), 1, jax.random.key(0)) for w in (W, -W))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "tree", saved)
        checkpointer.wait_until_finished()
        assert checkpointer.restore(tmp_path / "tree", other).base.data is other.base.data
