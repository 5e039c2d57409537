"""Finding what acts on a torch optimizer's step from outside its groups and its state."""

from collections.abc import Iterator, Sequence

from functional_optim.interop.refusals import Ignore, check_ignored
from functional_optim.interop.state.param_groups import TorchGroup
from functional_optim.interop.torch_optimizers import is_library_step


def check_nothing_else_acts(groups: Sequence[TorchGroup], ignore: Ignore) -> None:
    """Raises for a live optimizer's hooks, and for a state dict that holds more than torch's does."""
    for group in {group.place: group for group in groups}.values():
        if not group.is_live:
            extras = group.source.keys() - {"state", "param_groups"}
            problem = "The optimizer's state dict also holds {}; expected only 'state' and 'param_groups'."
            check_ignored(extras, ignore, problem)
    for group in groups:
        if group.is_live and (hook := next(_hooks(group), None)):
            problem = f"Nothing in JAX runs torch's {{}}, and {hook}. Do its work in your training step."
            check_ignored(["hooks"], ignore, problem)


def _hooks(group: TorchGroup) -> Iterator[str]:
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    attributes = vars(group.source)
    if attributes.get("_optimizer_step_pre_hooks") or attributes.get("_optimizer_step_post_hooks"):
        yield "the optimizer has a step hook"
    if _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        yield "a step hook is registered for all optimizers"
    patched = attributes.get("step")  # torch's schedulers put a wrapper here
    if patched and not is_library_step(patched) and is_library_step(type(group.source).step):
        yield "the optimizer's step has been replaced"
    for weight, param in zip(group.weights, group.options["params"], strict=True):
        if param._backward_hooks or param._post_accumulate_grad_hooks:
            yield f"{weight.name!r} has a hook on its gradient"
