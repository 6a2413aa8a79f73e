"""Train a self-normalising network on scikit-learn's digits with PyTorch."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import elukit.torch as ek

images, labels = load_digits(return_X_y=True)
split = train_test_split(images.astype("float32"), labels, random_state=0)
x_train, x_test, y_train, y_test = map(torch.from_numpy, split)
mean, std = x_train.mean(), x_train.std()  # SELU's fixed point needs standardised inputs.
x_train, x_test = (x_train - mean) / std, (x_test - mean) / std

torch.manual_seed(0)
model = ek.SelfNormalizingMLP(64, [64, 64, 64], 10, dropout=0.05)
optimizer = torch.optim.Adam(model.parameters(), 3e-3)

for _ in range(200):
    optimizer.zero_grad()
    F.cross_entropy(model(x_train), y_train).backward()
    optimizer.step()

model.eval()
print(f"test accuracy: {(model(x_test).argmax(-1) == y_test).float().mean():.3f}")
