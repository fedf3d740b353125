"""The classes that settings name with `_target_`, each checked before anything is called."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import hydra.utils
from hydra.errors import HydraException

from freetf.config.schema import TARGET, OptimizerConfig
from freetf.errors import UserError


def find_class(name: str | None, base: type) -> Any:
    """The subclass of `base` that the user named; `base` itself if they named none."""
    if name is None:
        return base
    if not _is_subclass(found := _find(name, name), base):
        raise UserError(f"{name} is not a subclass of {base.__name__}: name one.")
    return found


def instantiate(nodes: Mapping[str, Any], at: str, base: type = object) -> dict[str, Any]:
    """The values, with an object in place of each that has a `_target_`.

    Hydra would call anything, such as `os.system`. So nothing is built until every class is known to fit.
    """
    for name, node in nodes.items():
        if base is not object and not _makes(node, base, f"{at}.{name}"):
            raise UserError(f"{at}.{name} is no {base.__name__}: name a class with +{at}.{name}.{TARGET}=.")
        if "${" in str(node):  # Hydra would resolve it again, perhaps into a class that was never checked
            raise UserError(f"{at}.{name} cannot take a text with ${{: pass the object to freetf.train.")
        for target in _targets(node):
            if not _is_subclass(_find(target, f"{at}.{name}"), allowed := _argument_classes()):
                raise UserError(
                    f"{at}.{name} names {target}, which is not one of these classes or a subclass: "
                    f"{', '.join(kind.__name__ for kind in allowed)}. Pass other objects to freetf.train."
                )
    built: dict[str, Any] = {}
    for name, node in nodes.items():
        with _importing(f"{at}.{name}"):
            built |= hydra.utils.instantiate({name: node}, _convert_="all")
    return built


@contextmanager
def _importing(what: str) -> Iterator[None]:
    """Finds modules in the working directory too, as `python -m` does."""
    sys.path.append(os.getcwd())  # noqa: PTH109
    try:
        yield
    except (HydraException, ImportError, ValueError) as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"cannot build {what}: {reason}. Check its {TARGET} and its arguments.") from error
    finally:
        sys.path.pop()


def _find(target: object, at: str) -> object:
    with _importing(at):
        return hydra.utils.get_object(str(target))


def _is_subclass(found: object, bases: type | tuple[type, ...]) -> bool:
    return isinstance(found, type) and issubclass(found, bases)


def _makes(node: Any, base: type, at: str) -> bool:
    """Whether Hydra would make an instance of `base` from these keys."""
    called = isinstance(node, dict) and TARGET in node and not node.get("_partial_")
    return called and _is_subclass(_find(node[TARGET], at), base)


def _targets(node: Any) -> Iterator[Any]:
    """Each `_target_`, at any depth."""
    if isinstance(node, dict):
        if TARGET in node:
            yield node[TARGET]
        node = list(node.values())
    for inner in node if isinstance(node, list | tuple) else ():
        yield from _targets(inner)


def _argument_classes() -> tuple[type, ...]:
    """What a `_target_` may name as an argument of a module, a callback or a logger."""
    import torch
    from lightning.pytorch import Callback
    from lightning.pytorch.loggers import Logger

    optimizers = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, OptimizerConfig)
    return *optimizers, torch.nn.Module, Callback, Logger
