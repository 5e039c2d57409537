"""Moves a fine-tuning run from transformers' Trainer to a scanned Flax NNX model, and back.

Trainer fine-tunes SmolLM2 on Python's reference manual, in full and with LoRA. JAX goes on from its folder,
and Trainer resumes from ours. Each step is compared with a Trainer run that was not interrupted. It needs
about 10 GB of memory.

    python examples/finetune_smollm.py                    # downloads HuggingFaceTB/SmolLM2-135M-Instruct
    python examples/finetune_smollm.py --tiny --float64   # a small random model, with no download
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import torch
import transformers
from flax import nnx
from matplotlib.figure import Figure

import functional_optim as fo
from functional_optim import interop

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
BATCH, LENGTH = 2, 32
LORA_RANKS = {"full": 0, "LoRA": 8}

Observer = Callable[[int, torch.nn.Module], None]


class Attention(nnx.Module):
    def __init__(self, config: transformers.LlamaConfig, rank: int, rngs: nnx.Rngs) -> None:
        dense = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
        adapted = (
            functools.partial(nnx.LoRALinear, lora_rank=rank, use_bias=False, rngs=rngs) if rank else dense
        )
        width, shared = config.hidden_size, config.num_key_value_heads * config.head_dim
        self.q_proj, self.k_proj = adapted(width, width), dense(width, shared)
        self.v_proj, self.o_proj = adapted(width, shared), dense(width, width)
        self.groups, self.head_dim = config.num_key_value_heads, config.head_dim

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        def heads(y: jax.Array) -> jax.Array:
            return y.reshape(*y.shape[:2], self.groups, -1, self.head_dim)

        def rotated(y: jax.Array) -> jax.Array:
            first, second = jnp.split(y, 2, axis=-1)
            return y * cos[:, None, None] + jnp.concatenate([-second, first], -1) * sin[:, None, None]

        query, key = rotated(heads(self.q_proj(x))), rotated(heads(self.k_proj(x)))
        value = heads(self.v_proj(x))
        scores = jnp.einsum("bqghd,bkgd->bghqk", query, key[..., 0, :]) * self.head_dim**-0.5
        weights = jax.nn.softmax(scores, where=jnp.tri(x.shape[1], dtype=bool))
        return self.o_proj(jnp.einsum("bghqk,bkgd->bqghd", weights, value[..., 0, :]).reshape(x.shape))


class MLP(nnx.Module):
    def __init__(self, width: int, inner: int, rngs: nnx.Rngs) -> None:
        dense = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
        self.gate_proj, self.up_proj = dense(width, inner), dense(width, inner)
        self.down_proj = dense(inner, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    def __init__(self, config: transformers.LlamaConfig, rank: int, rngs: nnx.Rngs) -> None:
        norm = functools.partial(nnx.RMSNorm, config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.self_attn = Attention(config, rank, rngs)
        self.mlp = MLP(config.hidden_size, config.intermediate_size, rngs)

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        x += self.self_attn(self.input_layernorm(x), cos, sin)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nnx.Module):
    """Each parameter of `layers` is one array for all the layers. The head is tied to the embedding."""

    def __init__(self, config: transformers.LlamaConfig, rank: int, rngs: nnx.Rngs) -> None:
        self.embed_tokens = nnx.Embed(config.vocab_size, config.hidden_size, dtype=float, rngs=rngs)
        keys = jax.random.split(rngs(), config.num_hidden_layers)
        self.layers = nnx.vmap(lambda key: Layer(config, rank, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)

    def __call__(self, tokens: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        through = nnx.scan(lambda x, layer: layer(x, cos, sin), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.embed_tokens.attend(self.norm(through(self.embed_tokens(tokens), self.layers)))


def continue_in_jax(
    old: Path, new: Path, model: torch.nn.Module, rank: int, batches: np.ndarray, observe: Observer
) -> None:
    """Trains on `batches` from the Trainer's folder `old`, and saves the folder `new`."""
    graph, like = nnx.split(nnx.eval_shape(lambda: Llama(model.config, rank, nnx.Rngs(0))))
    layout = interop.Layout(like)
    params, opt, state = interop.from_checkpoint(old, model=model, layout=layout)

    # transformers rounds RoPE's tables to float32, so both sides use its own.
    tables = model.get_decoder().rotary_emb(torch.zeros((), dtype=model.dtype), torch.arange(LENGTH)[None])
    cos, sin = (table[0].numpy() for table in tables)

    def loss_fn(params: nnx.State, tokens: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, params)(tokens, cos, sin)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()

    @jax.jit(donate_argnums=(0, 1))
    def train_step(params: nnx.State, state: fo.State, tokens: jax.Array) -> tuple[nnx.State, fo.State]:
        return opt.step(params, fo.grad(loss_fn)(params, tokens), state)

    for tokens in batches:
        params, state = train_step(params, state, tokens)
        layout.write(params, model)  # only to measure the distance
        observe(int(state.count), model)
    interop.save_checkpoint(new, params, opt, state, like=old, model=model, layout=layout)


def load_model(tiny: bool, rank: int, dtype: torch.dtype) -> torch.nn.Module:
    torch.manual_seed(0)
    if tiny:
        config = transformers.LlamaConfig(
            **TINY, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True
        )
        model = transformers.LlamaForCausalLM(config)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if dtype == torch.float64:  # transformers' own norm would compute in float32
        for name, old in list(model.named_modules()):
            if name.endswith("norm"):
                model.set_submodule(name, new := torch.nn.RMSNorm(old.weight.shape, old.variance_epsilon))
                new.weight = old.weight
    if rank:
        lora = peft.LoraConfig(
            r=rank, lora_alpha=rank, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
        )
        model = peft.get_peft_model(model, lora)
    return model.to(dtype)


def train_in_torch(
    model: torch.nn.Module,
    batches: np.ndarray,
    folder: Path,
    observe: Observer,
    save_at: int = 0,
    resume: Path | None = None,
) -> None:
    """Runs Trainer over `batches`, with its own clipping, groups and schedule."""

    class Watcher(transformers.TrainerCallback):
        def on_step_end(
            self,
            args: object,
            state: transformers.TrainerState,
            control: transformers.TrainerControl,
            **_: object,
        ) -> None:
            observe(state.global_step, model)
            control.should_save = state.global_step == save_at

    def loss_fn(outputs: transformers.utils.ModelOutput, labels: torch.Tensor, **_: object) -> torch.Tensor:
        """The model's own loss would round the logits to float32."""
        logits = outputs["logits"][:, :-1]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())

    recipe = {"learning_rate": 2e-4, "weight_decay": 0.1, "lr_scheduler_type": "cosine_warmup_with_min_lr"}
    arguments = transformers.TrainingArguments(
        folder,
        **recipe,
        warmup_steps=2,
        lr_scheduler_kwargs={"min_lr_rate": 0.1},
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential",
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in torch.from_numpy(batches).flatten(0, 1)]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, compute_loss_func=loss_fn, callbacks=[Watcher()]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume and str(resume))


def trained_values(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([param.detach().flatten() for param in model.parameters() if param.requires_grad])


def compare(
    name: str, tiny: bool, dtype: torch.dtype, batches: np.ndarray, folder: Path
) -> dict[str, dict[int, float]]:
    """Returns the distance from the unbroken run after each step, as a share of how far that has moved."""
    load, third = functools.partial(load_model, tiny, LORA_RANKS[name]), len(batches) // 3
    start, curves = trained_values(load(dtype)), {"rounding": {}, "JAX": {}, "resumed": {}}
    # In float64, torch's own rounding is its float32 run's distance, scaled by the ratio of the two epsilons.
    scale = torch.finfo(dtype).eps / torch.finfo(torch.float32).eps

    def keep(step: int, model: torch.nn.Module) -> None:
        torch.save(trained_values(model), folder / f"{step}.pt")

    def measure(curve: str, step: int, model: torch.nn.Module) -> None:
        unbroken = torch.load(folder / f"{step}.pt")
        moved = (unbroken - start).double().norm()
        distance = float((trained_values(model) - unbroken).double().norm() / moved)
        curves[curve][step] = distance * scale if curve == "rounding" else distance
        if curve != "rounding":
            print(
                f"{name:4}  {step:4}  {curve:7}  {distance:8.1e}  {curves['rounding'][step]:8.1e}", flush=True
            )

    print(f"{name}: training without a break, in float32 and in float64", flush=True)
    train_in_torch(load(dtype), batches, folder, keep, save_at=third)
    other = torch.float32 if dtype == torch.float64 else torch.float64
    train_in_torch(load(other), batches, folder, functools.partial(measure, "rounding"))
    print("run   step  side     distance  torch's own rounding", flush=True)
    old, new = (folder / f"checkpoint-{step}" for step in (third, 2 * third))
    own = batches[third : 2 * third]
    continue_in_jax(old, new, load(dtype), LORA_RANKS[name], own, functools.partial(measure, "JAX"))
    train_in_torch(load(dtype), batches, folder, functools.partial(measure, "resumed"), resume=new)
    return curves


def plot(results: dict[str, dict[str, dict[int, float]]], title: str) -> None:
    """Writes finetune_smollm.png."""
    styles = {
        "rounding": ("C7.--", "torch's own rounding"),
        "JAX": ("C0o-", "JAX, from Trainer's folder"),
        "resumed": ("C1s-", "Trainer, from our folder"),
    }
    figure = Figure(figsize=(8.5, 3.4), layout="constrained")
    for ax, (name, curves) in zip(figure.subplots(1, 2, sharey=True), results.items(), strict=True):
        for curve, (style, label) in styles.items():
            ax.semilogy(list(curves[curve]), list(curves[curve].values()), style, label=label, markersize=5)
        ax.set(title=name, xlabel="step", xticks=list(curves["rounding"]))
    figure.axes[0].set_ylabel("distance from the unbroken run,\nas a share of how far that has moved")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.suptitle(title)
    figure.savefig("finetune_smollm.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="use a small random model, with no download")
    parser.add_argument(
        "--float64", action="store_true", help="train in float64, where no fault hides in rounding"
    )
    parser.add_argument(
        "--steps", type=int, default=2, help="the steps of each of the three parts (default: 2)"
    )
    args = parser.parse_args()
    if not 1 <= args.steps <= 100:
        parser.error("--steps must be from 1 to 100")
    jax.config.update("jax_enable_x64", args.float64)
    jax.config.update("jax_default_matmul_precision", "highest")
    transformers.logging.disable_progress_bar()

    text = "\n".join(topics[name] for name in sorted(topics))[:200_000]
    tokens = (
        list(text.encode())
        if args.tiny
        else transformers.AutoTokenizer.from_pretrained(MODEL).encode(text, verbose=False)
    )
    batches = np.reshape(tokens[: 3 * args.steps * BATCH * LENGTH], (-1, BATCH, LENGTH))
    dtype, results = torch.float64 if args.float64 else torch.float32, {}
    for name in LORA_RANKS:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = compare(name, args.tiny, dtype, batches, Path(folder))
    for name, curves in results.items():
        ours, own = (curves[curve][len(batches)] for curve in ("resumed", "rounding"))
        print(f"{name}: ends {ours:.1e} from the unbroken run; torch's own rounding comes to {own:.1e}")
    model = "A tiny Llama" if args.tiny else MODEL.partition("/")[2]
    plot(results, f"{model}, AdamW, {str(dtype).removeprefix('torch.')}")


if __name__ == "__main__":
    main()
