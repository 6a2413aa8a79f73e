"""Train a self-normalising network on scikit-learn's digits with Flax NNX."""

import optax
from flax import nnx
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from elukit.jax.nnx import SelfNormalizingMLP

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(images, labels, random_state=0)
mean, std = x_train.mean(), x_train.std()  # SELU's fixed point needs standardised inputs.
x_train, x_test = (x_train - mean) / std, (x_test - mean) / std

model = SelfNormalizingMLP(64, [64, 64, 64, 10], dropout_rate=0.05, rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)


def compute_loss(model: SelfNormalizingMLP, x: Array, y: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()


@nnx.jit
def run_training_step(
    model: SelfNormalizingMLP, optimizer: nnx.Optimizer, x: Array, y: Array
) -> None:
    optimizer.update(model, nnx.grad(compute_loss)(model, x, y))


for _ in range(200):
    run_training_step(model, optimizer, x_train, y_train)

model.eval()
print(f"test accuracy: {(model(x_test).argmax(-1) == y_test).mean():.3f}")
