"""Train a small network on scikit-learn's handwritten digits, and draw its graph."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import gorgo as gg
from gorgo import nn


def main(epochs=60, hidden=64, batch=32, out="out"):
    images, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        images / 16, labels, test_size=0.25, stratify=labels, random_state=0
    )
    rng = np.random.default_rng(0)

    # "batch" is a named dimension: one compiled function serves every batch size.
    x = gg.Input("x", ("batch", 64), "float32")
    y = gg.Input("y", ("batch",), "int64")
    w1 = gg.Param(nn.he_normal((64, hidden), rng), name="w1")
    b1 = gg.Param(np.zeros(hidden, "float32"), name="b1")
    w2 = gg.Param(nn.glorot_normal((hidden, 10), rng), name="w2")
    b2 = gg.Param(np.zeros(10, "float32"), name="b2")

    with gg.scope("hidden"):
        h = gg.tanh(x @ w1 + b1)
    with gg.scope("output"):
        logits = h @ w2 + b2
    with gg.scope("loss"):
        loss = nn.cross_entropy(logits, y)

    params = {w.name: w for w in gg.params(loss)}
    grads = gg.grad(loss, params)
    updates = {w: w - 0.2 * grads[name] for name, w in params.items()}
    step = gg.compile([x, y], loss, updates, backend="native")
    predict = gg.compile([x], gg.argmax(logits, axis=1), backend="native")

    for _ in (progress := trange(epochs, desc="Training", unit="epoch")):
        order = rng.permutation(len(train_x))
        batches = np.split(order, range(batch, len(order), batch))
        mean_loss = np.mean([step(train_x[rows], train_y[rows]) for rows in batches])
        progress.set_postfix(loss=f"{mean_loss:.4f}", refresh=False)

    accuracy = np.mean(predict(test_x) == test_y)
    print(f"Held-out accuracy: {accuracy:.1%} of {len(test_y)} images ({step.backend} backend)")
    if out:
        Path(out).mkdir(parents=True, exist_ok=True)
        gg.draw({"loss": loss, "grad": grads}, path := Path(out, "digits.svg"))
        print(f"Drew the loss and its gradients in {path}")
    return {"accuracy": accuracy, "loss": mean_loss}


if __name__ == "__main__":
    main()
