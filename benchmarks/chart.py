"""A race as a picture: each peer's time over gorgo's, on a logarithmic scale."""

import matplotlib.pyplot as plt

PEERS = {
    "jax": ("JAX", "o"),
    "torch": ("PyTorch", "s"),
    "torch.compile": ("torch.compile", "D"),
    "pytensor": ("PyTensor", "^"),
    "casadi": ("CasADi", "v"),
    "onnxruntime": ("onnxruntime", "P"),
}


def draw(times, path):
    """`times` has, for each workload, each system's seconds for a call."""
    times = {name: dict(row) for name, row in times.items() if "gorgo" in row}
    for row in times.values():  # each peer is shown at its best
        if "jax.loops" in row:
            row["jax"] = min(row["jax.loops"], row.get("jax", row["jax.loops"]))
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gorgo"}):
        figure, axes = plt.subplots(figsize=(7.5, 0.38 * len(times) + 1.3), layout="constrained")
        for system, (label, marker) in PEERS.items():
            rows = enumerate(times.values())
            if points := [(row[system] / row["gorgo"], i) for i, row in rows if system in row]:
                axes.scatter(*zip(*points, strict=True), label=label, marker=marker, zorder=3)
        axes.axvline(1, color="black", label="gorgo")
        axes.set(xscale="log", xlabel="time for a call, as a multiple of gorgo's")
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:,g}")
        axes.set_yticks(range(len(times)), times)
        axes.invert_yaxis()
        axes.grid(color="0.9")
        figure.legend(loc="outside upper center", ncols=6, frameon=False, columnspacing=0.8)
        figure.savefig(path, metadata={"Date": None})
