"""Draw the loss and gradients of a softmax classifier. This is the picture in the README.

A small `max_nodes` folds a scope into one box; raise it to see every op.
"""

from pathlib import Path

import numpy as np

import gorgo as gg


def main(features=64, classes=10, max_nodes=40, out="out"):
    x = gg.Input("x", ("batch", features), "float32")
    y = gg.Input("y", ("batch", classes), "float32")
    w = gg.Param(np.zeros((features, classes), "float32"), name="w")
    b = gg.Param(np.zeros(classes, "float32"), name="b")

    logits = x @ w + b
    with gg.scope("cross-entropy"):
        loss = -gg.sum(y * gg.log_softmax(logits))
    dw, db = gg.grad(loss, [w, b])

    Path(out).mkdir(parents=True, exist_ok=True)
    path = Path(out, "graph.svg")
    svg = gg.draw({"loss": loss, "dw": dw, "db": db}, path, max_nodes=max_nodes)
    print(f"Drew the loss and its gradients in {path}")
    return {"svg": svg}


if __name__ == "__main__":
    main()
