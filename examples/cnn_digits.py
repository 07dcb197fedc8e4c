"""A convolutional network with batch norm and dropout, on scikit-learn's handwritten digits."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import gorgo as gg
from gorgo import nn, optim


class Network(nn.Layer):
    def __init__(self, width, rng):
        self.first = nn.Conv(1, width, 3, padding="same", seed=rng)
        self.norm = nn.BatchNorm(width)
        self.second = nn.Conv(width, 2 * width, 3, padding="same", seed=rng)
        self.head = nn.Linear(2 * width * 4 * 4, 10, seed=rng)
        self.noise = gg.random.Generator(0)

    def __call__(self, x, training):
        h = nn.relu(self.norm(self.first(x), training))
        h = nn.max_pool(nn.relu(self.second(h)), 2).reshape((x.shape[0], -1))
        return self.head(nn.dropout(h, 0.25, self.noise, training))


def main(epochs=15, width=16, batch=32, out="out"):
    images, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        images.reshape(-1, 1, 8, 8) / 16, labels, test_size=0.25, stratify=labels, random_state=0
    )
    rng = np.random.default_rng(0)
    cuts = range(batch, len(train_x), batch)

    network = Network(width, rng)
    x = gg.Input("x", ("batch", 1, 8, 8), "float32")
    y = gg.Input("y", ("batch",), "int64")
    loss = nn.cross_entropy(network(x, training=True), y)
    rate = optim.cosine_schedule(0.01, epochs * (len(cuts) + 1))
    step = gg.compile([x, y], loss, optim.adamw(loss, network.params, rate))
    predict = gg.compile([x], gg.argmax(network(x, training=False), axis=1))

    for _ in (progress := trange(epochs, desc="Training", unit="epoch")):
        batches = np.split(rng.permutation(len(train_x)), cuts)
        mean_loss = np.mean([step(train_x[rows], train_y[rows]) for rows in batches])
        progress.set_postfix(loss=f"{mean_loss:.4f}", refresh=False)

    guesses = predict(test_x)
    accuracy = np.mean(guesses == test_y)
    print(f"Held-out accuracy: {accuracy:.1%} of {len(test_y)} images")
    if out:
        figure = Figure((8, 2.6), layout="constrained")
        figure.suptitle("Guesses for held-out digits, mistakes first")
        mistakes_first = np.argsort(guesses == test_y, kind="stable")
        for axes, i in zip(figure.subplots(2, 8).flat, mistakes_first, strict=False):
            axes.imshow(test_x[i, 0], cmap="gray_r")
            axes.set(xticks=[], yticks=[], title=guesses[i])
            if guesses[i] != test_y[i]:
                axes.set_title(f"{guesses[i]}, not {test_y[i]}", color="red")
        Path(out).mkdir(parents=True, exist_ok=True)
        figure.savefig(path := Path(out, "cnn_digits.png"))
        print(f"Wrote {path}")
    return {"accuracy": accuracy, "loss": mean_loss}


if __name__ == "__main__":
    main()
