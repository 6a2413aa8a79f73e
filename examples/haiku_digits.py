"""Train a small ELU network, with a learned α, on scikit-learn's digits with Haiku."""

import haiku as hk
import jax
import optax
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from elukit.jax.haiku import BiasELU

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(images / 16, labels, random_state=0)


@hk.without_apply_rng
@hk.transform
def model(x: Array) -> Array:
    x = BiasELU(learn_alpha=True)(hk.Linear(64, with_bias=False)(x))
    x = BiasELU()(hk.Linear(64, with_bias=False)(x), residual=x)
    return hk.Linear(10)(x)


def compute_loss(params: hk.Params, x: Array, y: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()


@jax.jit
def run_training_step(
    params: hk.Params, state: optax.OptState, x: Array, y: Array
) -> tuple[hk.Params, optax.OptState]:
    updates, state = optimizer.update(jax.grad(compute_loss)(params, x, y), state)
    return optax.apply_updates(params, updates), state


optimizer = optax.adam(1e-2)
params = model.init(jax.random.key(0), x_test)
state = optimizer.init(params)
for _ in range(200):
    params, state = run_training_step(params, state, x_train, y_train)

print(f"test accuracy: {(model.apply(params, x_test).argmax(-1) == y_test).mean():.3f}")
