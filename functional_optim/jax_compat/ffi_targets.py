"""Registering a CPU kernel while the package is imported, before JAX has started a back end."""

import jax


def register_on_cpu(name: str, handler: object) -> None:
    """`jax.ffi.register_ffi_target` for the CPU, which raises at once if XLA refuses the handler.

    Until the CPU back end starts, JAX only queues a handler, and a refusal would then keep that back end
    from starting. We cannot start it here, as the user may still configure it. So we open the queue as JAX
    will.
    """
    from jaxlib import _jax, xla_client

    xla_client.register_custom_call_handler("cpu", _jax.register_custom_call_target)
    jax.ffi.register_ffi_target(name, handler, platform="cpu")
