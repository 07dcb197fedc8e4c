"""Embed sentences with a trained ONNX model, all-MiniLM-L6-v2, and then fine-tune its last layer.

The model (90 MB) is downloaded from Hugging Face on the first run.
"""

import json
import re
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure

import gorgo as gg
from gorgo import nn, optim

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
# The model ranks by topic. Fine-tuning teaches it these pairs, which it cannot guess.
PAIRS = [
    ("The printer on the second floor is jammed.", "Ask the facilities team."),
    ("I cannot log in to my laptop.", "Call the help desk."),
    ("My travel expenses were not paid back.", "Write to the accounts office."),
    ("How many days of leave do I have left?", "See the personnel portal."),
    ("A visitor is waiting for a badge.", "Go to the front door."),
    ("The contract needs one more signature.", "Talk to our lawyers."),
]


def word_pieces(word, vocabulary):
    """The longest known pieces of a word, from its front."""
    pieces, start = [], 0
    while start < len(word):
        mark = "##" if start else ""
        ends = [end for end in range(len(word), start, -1) if mark + word[start:end] in vocabulary]
        if not ends:
            return ["[UNK]"]
        pieces.append(mark + word[start : ends[0]])
        start = ends[0]
    return pieces


def tokenise(sentences, vocabulary):
    """The model's inputs for plain English sentences, padded to the longest."""
    rows = []
    for sentence in sentences:
        words = re.findall(r"[^\W_]+|\S", sentence.lower())
        pieces = [piece for word in words for piece in word_pieces(word, vocabulary)]
        rows.append([vocabulary[piece] for piece in ["[CLS]", *pieces, "[SEP]"]])
    ids = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}


def main(steps=10, out="out"):
    tokenizer = Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_text("utf-8")
    vocabulary = json.loads(tokenizer)["model"]["vocab"]
    model = gg.onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"), trainable=True)

    # A sentence's embedding is the mean of its tokens' states, scaled to length 1.
    (states,), mask = model.outputs, model.inputs[1]
    total = gg.sum(states * mask[:, :, None].astype("float32"), axis=1)
    embeddings = total / gg.linalg.norm(total, axis=1, keepdims=True)
    embed = gg.compile(model.inputs, embeddings)  # once, for any batch and length

    sentences = ["A cat sleeps on the sofa.", "A kitten is napping.", "Interest rates rose again."]
    vectors = embed(**tokenise(sentences, vocabulary))
    similarity = vectors @ vectors.T
    for other, score in zip(sentences[1:], similarity[0, 1:], strict=True):
        print(f"{score:5.2f}  {sentences[0]} | {other}")

    # Each question should be nearer to its own answer than to the others in the batch.
    pairs = embeddings.reshape(-1, 2, embeddings.shape[1])
    scores = 20 * pairs[:, 0] @ pairs[:, 1].T
    loss = nn.cross_entropy(scores, gg.arange(scores.shape[0]))
    last_layer = [p for p in model.params if p.ndim == 2][-6:]
    step = gg.compile(model.inputs, loss, optim.adam(loss, last_layer, lr=2e-4))
    batch = tokenise([sentence for pair in PAIRS for sentence in pair], vocabulary)
    losses = [float(step(**batch)) for _ in range(steps)]
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} in {steps} steps")

    figure = Figure(figsize=(5, 3), layout="constrained")
    figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss"}).plot(losses, marker="o")
    Path(out).mkdir(parents=True, exist_ok=True)
    figure.savefig(Path(out) / "sentence_embeddings.png")
    return {"similarity": similarity, "losses": losses}


if __name__ == "__main__":
    main()
