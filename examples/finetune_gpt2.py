"""Starts fine-tuning distilgpt2 in PyTorch, continues in JAX, and measures the distance between the two.

The torch run goes on unbroken beside the JAX one. The recipe has tied embeddings, no decay on biases and
norms, clipping, a warm-up, and lower layers that are unfrozen only after the hand-over. Both run in float64,
so that a fault cannot hide in rounding. It needs about 7 GB of memory.

    python examples/finetune_gpt2.py           # downloads distilbert/distilgpt2
    python examples/finetune_gpt2.py --tiny    # the same code on a small random model, with no download
"""

import argparse
import fnmatch
import functools
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers
from matplotlib.figure import Figure

import functional_optim as fo
from functional_optim import interop

Params = dict[str, jax.Array]

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH = 2, 32
WARM_UP, HAND_OVER, UNFREEZE = 6, 4, 8
MAX_GRAD_NORM = 1.0


def load(tiny: bool) -> tuple[Any, np.ndarray]:
    """Returns the model, and Python's own reference manual as its tokens."""
    text = "\n".join(topics[name] for name in sorted(topics))[:100_000]
    if tiny:
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=256, n_positions=LENGTH, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
        )
        model, tokens = transformers.GPT2LMHeadModel(config), list(text.encode())
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    return model.double().eval(), np.array(tokens)  # eval() turns off dropout, which JAX could not repeat


def gpt2_loss(params: Params, tokens: jax.Array, config: Any) -> jax.Array:
    """GPT-2 in plain JAX, on the flat dict that `from_torch` returns."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + config.layer_norm_epsilon)
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    def attention(name: str, x: jax.Array) -> jax.Array:
        heads = dense(f"{name}.c_attn", x).reshape(*x.shape[:2], 3, config.n_head, -1)
        query, key, value = jnp.unstack(heads, axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / np.sqrt(query.shape[-1])
        weights = jax.nn.softmax(scores, where=jnp.tri(x.shape[1], dtype=bool))
        return dense(f"{name}.c_proj", jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(x.shape))

    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    embedding = params["transformer.wte.weight"]  # the head is tied to it, so there is one leaf
    x = embedding[inputs] + params["transformer.wpe.weight"][: inputs.shape[1]]
    for block in (f"transformer.h.{i}" for i in range(config.n_layer)):
        x += attention(f"{block}.attn", norm(f"{block}.ln_1", x))
        x += dense(f"{block}.mlp.c_proj", jax.nn.gelu(dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))))
    logits = norm("transformer.ln_f", x) @ embedding.T
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def distance(params: Params, model: Any) -> float:
    """The largest difference in any element of any parameter."""
    return max(
        float(np.abs(np.asarray(params[n]) - p.detach().numpy()).max()) for n, p in model.named_parameters()
    )


def plot(torch_losses: list[float], jax_losses: list[float], distances: list[float], title: str) -> None:
    """Writes finetune_gpt2.png."""
    figure = Figure(figsize=(8.5, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    steps = np.arange(1, len(torch_losses) + 1)
    left.plot(steps, torch_losses, "C1-", label="PyTorch, unbroken")
    left.plot(steps[HAND_OVER:], jax_losses, "C0o", markersize=4, label="continued in JAX")
    left.set(xlabel="step", ylabel="loss on the batch", xticks=steps[1::2])
    left.margins(y=0.25)
    left.legend(loc="lower center", ncols=2, fontsize="small", framealpha=1)
    right.semilogy(steps[HAND_OVER:], distances, "C0o-", markersize=4)
    right.set(xlabel="step", ylabel="largest parameter distance", ylim=(1e-17, 1e-9))
    for step, event in ((HAND_OVER, "hand-over"), (UNFREEZE, "lower layers unfrozen")):
        for ax in (left, right):
            ax.axvline(step + 0.5, color="gray", linestyle=":")
        right.text(step + 0.7, 0.93, event, color="gray", transform=right.get_xaxis_transform())
    figure.suptitle(title)
    figure.savefig("finetune_gpt2.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="use a small random model, with no download")
    parser.add_argument("--steps", type=int, default=16, help="the steps in all (default: 16)")
    args = parser.parse_args()
    if args.steps <= UNFREEZE:
        parser.error(f"--steps must be more than {UNFREEZE}, the step after which the lower layers train")
    jax.config.update("jax_enable_x64", True)

    model, tokens = load(args.tiny)
    starts = np.random.default_rng(0).integers(len(tokens) - LENGTH, size=(args.steps, BATCH, 1))
    batches = tokens[starts + np.arange(LENGTH + 1)]
    lower = [f"transformer.h.{i}.*" for i in range(model.config.n_layer // 2)]

    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, weight_decay=0.1)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, WARM_UP, 2 * args.steps)

    def torch_step(step: int) -> float:
        for name, param in model.named_parameters():
            param.requires_grad_(step >= UNFREEZE or not any(fnmatch.fnmatch(name, glob) for glob in lower))
        batch = torch.from_numpy(batches[step])
        # The model's own labels= would round the logits to float32.
        loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]).logits.mT, batch[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.item()

    print("step  torch loss    JAX loss  distance")
    torch_losses = []
    for step in range(HAND_OVER):
        torch_losses.append(torch_step(step))
        print(f"{step + 1:4}  {torch_losses[-1]:10.6f}", flush=True)

    params, opt, state = interop.from_torch(model, optimizer, scheduler, max_grad_norm=MAX_GRAD_NORM)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def jax_step(params: Params, state: fo.State, batch: jax.Array) -> tuple[Params, fo.State, jax.Array]:
        loss, grads = fo.value_and_grad(gpt2_loss)(params, batch, model.config)
        grads = fo.freeze(grads, lower, when=state.count < UNFREEZE)
        return *opt.step(params, grads, state), loss

    jax_losses, distances = [], []
    for step in range(HAND_OVER, args.steps):
        torch_losses.append(torch_step(step))
        params, state, loss = jax_step(params, state, batches[step])
        jax_losses.append(float(loss))
        distances.append(distance(params, model))
        print(
            f"{step + 1:4}  {torch_losses[-1]:10.6f}  {jax_losses[-1]:10.6f}  {distances[-1]:8.1e}",
            flush=True,
        )

    counts = sorted({int(count) for count in opt.step_counts(params, state).values()})
    print(f"Step counts: {counts[0]} for the lower layers, {counts[-1]} for the rest")
    print(f"Distance from the unbroken PyTorch run: {distances[-1]:.1e}")
    plot(
        torch_losses,
        jax_losses,
        distances,
        f"{'A tiny GPT-2' if args.tiny else 'distilgpt2'}, AdamW, float64",
    )


if __name__ == "__main__":
    main()
