"""A small character-level GPT, trained on the language reference that ships with Python."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import gorgo as gg
from gorgo import nn, optim


class Block(nn.Layer):
    def __init__(self, width, heads, rng):
        self.heads = heads
        self.norms = [nn.LayerNorm(width), nn.LayerNorm(width)]
        self.qkv = [nn.Linear(width, width, seed=rng) for _ in "qkv"]
        self.mix = nn.Linear(width, width, seed=rng)
        self.up = nn.Linear(width, 4 * width, seed=rng)
        self.down = nn.Linear(4 * width, width, seed=rng)

    def __call__(self, x):
        h = self.norms[0](x)
        by_head = (*x.shape[:2], self.heads, -1)
        q, k, v = (layer(h).reshape(by_head).swapaxes(1, 2) for layer in self.qkv)
        x = x + self.mix(nn.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape))
        return x + self.down(nn.gelu(self.up(self.norms[1](x))))


class GPT(nn.Layer):
    def __init__(self, letters, context, width, layers, rng):
        self.letter = nn.Embedding(letters, width, seed=rng)
        self.place = nn.Embedding(context, width, seed=rng)
        self.blocks = [Block(width, 4, rng) for _ in range(layers)]
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, letters, seed=rng)

    def __call__(self, tokens):
        x = self.letter(tokens) + self.place(gg.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def prose():
    """The paragraphs of prose, each once: topics overlap, and held-out text must be unseen."""
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    return "\n".join(p for p in dict.fromkeys(paragraphs) if p.endswith(".") and "..." not in p)


def main(steps=1000, context=32, width=64, layers=2, batch=32, out="out"):
    letters, codes = np.unique(list(prose()), return_inverse=True)
    train, held_out = np.split(codes, [len(codes) * 9 // 10])
    rng = np.random.default_rng(0)

    def excerpts(codes, count):
        starts = rng.integers(len(codes) - context, size=(count, 1))
        rows = codes[starts + np.arange(context + 1)]
        return rows[:, :-1], rows[:, 1:]

    model = GPT(len(letters), context, width, layers, rng)
    x = gg.Input("x", ("batch", context), "int64")
    y = gg.Input("y", ("batch", context), "int64")
    loss = nn.cross_entropy(model(x), y)
    rate = optim.warmup_schedule(optim.cosine_schedule(0.01, steps), 20)
    grads = optim.clip_by_global_norm(gg.grad(loss, model.params), 1.0)
    step = gg.compile([x, y], loss, optim.adamw(loss, model.params, rate, grads=grads))

    losses = [step(*excerpts(train, batch)) for _ in trange(steps, desc="Training", unit="step")]
    final = gg.compile([x, y], loss)(*excerpts(held_out, 256))
    frequencies = np.bincount(codes) / len(codes)
    baseline = -frequencies @ np.log(frequencies)

    noise = gg.random.Generator(0)

    def write(window, _):
        gumbel = -gg.log(-gg.log(noise.random((len(letters),))))
        letter = gg.argmax(model(window[None])[0, -1] + 0.7 * gumbel)  # at temperature 0.7
        return gg.concatenate([window[1:], letter[None]]), letter

    _, written = gg.scan(write, train[:context], length=300)
    sample = "".join(letters[gg.compile([], written)()])

    print(f"Loss in nats a character: {losses[0]:.2f} at first, {final:.2f} held out at the end")
    print(f"Letter frequencies alone give {baseline:.2f}. A sample:\n\n{sample}\n")
    if out:
        figure = Figure((7, 3.5), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel="step", ylabel="nats a character", title="A character-level GPT")
        axes.plot(losses, linewidth=0.7, label="training loss")
        axes.plot(steps, final, "o", label="held-out loss")
        axes.axhline(baseline, color="gray", linestyle="--", label="letter frequencies alone")
        axes.legend()
        Path(out).mkdir(parents=True, exist_ok=True)
        figure.savefig(path := Path(out, "char_gpt.png"))
        print(f"Wrote {path}")
    return {"losses": losses, "held_out": final, "baseline": baseline, "sample": sample}


if __name__ == "__main__":
    main()
