"""Learns word vectors from Python's language reference, by skip-gram with negative sampling and SparseAdam.

The text is `pydoc_data.topics`, which comes with Python. Each step touches only the rows that it looks up.
"""

import argparse
import collections
import re
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import functional_optim as fo

WIDTH, WINDOW, NEGATIVES, BATCH, CHUNK = 32, 4, 5, 256, 100
SHOWN = [
    *("list", "tuple", "set", "dictionary", "sequence", "mapping"),
    *("try", "except", "finally", "break", "continue", "loop"),
    *("integer", "float", "decimal", "complex", "digits", "precision"),
]

Params = dict[str, jax.Array]
Carry = tuple[Params, fo.State]
Batch = tuple[jax.Array, jax.Array]  # the words and their contexts

opt = fo.sparse_adam(lr=0.01)


def loss_fn(params: Params, words: jax.Array, contexts: jax.Array) -> jax.Array:
    """The first context of each word is a real neighbour, and the others are drawn at random."""
    scores = jnp.einsum("bd,bkd->bk", params["words"][words], params["contexts"][contexts])
    return jnp.mean(jax.nn.softplus(-scores[:, 0]) + jax.nn.softplus(scores[:, 1:]).sum(1))


@jax.jit(donate_argnums=0)
def train_chunk(carry: Carry, batches: Batch) -> tuple[Carry, jax.Array]:
    def train_step(carry: Carry, batch: Batch) -> tuple[Carry, jax.Array]:
        params, state = carry
        loss, grads = fo.value_and_grad(loss_fn, sparse="*")(params, *batch)  # each leaf gets fo.Rows
        return opt.step(params, grads, state), loss

    return jax.lax.scan(train_step, carry, batches)


def draw(rng: np.random.Generator, text: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Words and their contexts. Frequent words are thinned out first, as in word2vec."""
    shares = np.bincount(text) / len(text)
    text = text[rng.random(len(text)) ** 2 * shares[text] < 1e-3]
    places = rng.integers(WINDOW, len(text) - WINDOW, shape)
    neighbours = text[places + rng.integers(1, WINDOW + 1, shape) * rng.choice([-1, 1], shape)]
    return text[places], np.concatenate([neighbours[..., None], rng.choice(text, (*shape, NEGATIVES))], -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--plot", default="word_vectors.png", help="where to save the plot")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    lines = dict.fromkeys("\n".join(topics.values()).lower().splitlines())  # some topics repeat others
    words = re.findall("[a-z]{2,}", " ".join(lines))
    vocabulary = [word for word, count in collections.Counter(words).most_common() if count >= 5]
    ids = {word: i for i, word in enumerate(vocabulary)}
    text = np.array([ids[word] for word in words if word in ids])
    print(f"{len(text)} words of text, {len(vocabulary)} distinct")

    params = {name: jnp.float32(rng.normal(size=(len(ids), WIDTH)) / WIDTH) for name in ("words", "contexts")}
    carry, curve = (params, opt.init(params)), []
    for _ in (bar := trange(0, args.steps, CHUNK, unit="chunk")):
        carry, losses = train_chunk(carry, draw(rng, text, (CHUNK, BATCH)))
        curve.extend(np.asarray(losses))
        bar.set_postfix(loss=f"{losses.mean():.3f}")
    blind = np.log(1 + NEGATIVES) + NEGATIVES * np.log(1 + 1 / NEGATIVES)
    print(f"training loss: {losses.mean():.2f}; the best without looking at the words is {blind:.2f}")

    vectors = np.asarray(carry[0]["words"] - carry[0]["words"].mean(0))
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    for word in SHOWN[::6]:
        nearest = np.argsort(-vectors @ vectors[ids[word]])[1:7]
        print(f"{word}: {', '.join(vocabulary[i] for i in nearest)}")

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(curve, linewidth=0.7, label="each batch")
    left.axhline(blind, color="gray", linestyle="--", label="the best without looking at the words")
    left.set(xlabel="step", ylabel="training loss", title="Skip-gram with SparseAdam")
    left.legend()
    shown = vectors[[ids[word] for word in SHOWN]]
    figure.colorbar(right.imshow(shown @ shown.T, cmap="RdBu_r", vmin=-1, vmax=1))
    right.set_xticks(range(len(SHOWN)), SHOWN, rotation=90)
    right.set_yticks(range(len(SHOWN)), SHOWN)
    right.set_title("Cosine similarity of the vectors")
    figure.savefig(args.plot, dpi=110)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
