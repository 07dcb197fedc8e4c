"""Train a network on scikit-learn's digits, and make a web page that reads a digit as you draw it.

The page needs ziglang to build, and a web server to run: see what this script prints.
"""

import shutil
from pathlib import Path

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gorgo as gg
from gorgo import nn, optim


def distorted(images, rng):
    """Slanted, stretched, thinned or thickened, since a mouse draws less evenly than a pen."""
    count, centre = len(images), 3.5
    grid = np.mgrid[:8, :8] - centre
    matrices = np.eye(2) + rng.normal(size=(count, 2, 2)) * [[0.04, 0.1], [0.12, 0.12]]
    shifts = rng.normal(size=(2, count, 1, 1)) * 0.25
    places = np.einsum("nij,jyx->inyx", matrices, grid) + centre + shifts
    which = np.broadcast_to(np.arange(count)[:, None, None], (count, 8, 8))
    moved = ndimage.map_coordinates(
        images.reshape(-1, 8, 8), [which, *places], order=1, mode="grid-constant"
    )
    return moved.reshape(-1, 64) ** rng.uniform(0.6, 1.5, (count, 1))


def trained(epochs, hidden=64, batch=32):
    """The function from images to probabilities, and its accuracy on held-out images."""
    images, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        images / 16, labels, test_size=0.25, stratify=labels, random_state=0
    )
    rng = np.random.default_rng(0)
    x, y = gg.Input("x", ("batch", 64), "float32"), gg.Input("y", ("batch",), "int64")
    w1 = gg.Param(nn.glorot_normal((64, hidden), rng), "w1")
    b1 = gg.Param(np.zeros(hidden, "float32"), "b1")
    w2 = gg.Param(nn.glorot_normal((hidden, 10), rng), "w2")
    b2 = gg.Param(np.zeros(10, "float32"), "b2")
    logits = gg.tanh(x @ w1 + b1) @ w2 + b2
    loss = nn.cross_entropy(logits, y)

    step = gg.compile([x, y], loss, optim.adam(loss, gg.params(loss), lr=3e-3))
    for _ in range(epochs):
        varied, order = distorted(train_x, rng), rng.permutation(len(train_x))
        for rows in np.split(order, range(batch, len(order), batch)):
            step(varied[rows], train_y[rows])
    predict = gg.compile([x], {"probabilities": gg.softmax(logits)})
    return predict, np.mean(predict(test_x)["probabilities"].argmax(1) == test_y)


def main(epochs=150, out="out"):
    predict, accuracy = trained(epochs)
    folder = Path(out, "digit_page")
    gg.export(predict, folder, target="wasm")
    shutil.copyfile(Path(__file__).with_suffix(".html"), folder / "index.html")
    size = sum(path.stat().st_size for path in folder.iterdir())
    print(f"Held-out accuracy: {accuracy:.1%}. The page and its model take {size:,} bytes.")
    print(f"Run `python -m http.server -b 127.0.0.1 -d {folder}`, and open http://127.0.0.1:8000")
    return {"accuracy": accuracy, "folder": folder, "bytes": size}


if __name__ == "__main__":
    main()
