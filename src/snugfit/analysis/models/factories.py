"""`package.module:function` and `file.py:function`: a model that the user's own code makes."""

import inspect
import pkgutil
import sys
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from snugfit.analysis.models.examples import Exemplified
from snugfit.analysis.models.failures import cause, source_of
from snugfit.analysis.models.kinds import subject_of
from snugfit.analysis.models.paths import expanded
from snugfit.analysis.models.subject import Call, Subject
from snugfit.capture.weightless import built_on_meta, meta_copy, settled
from snugfit.errors import InputError


def load_factory(place: str, attribute: str) -> Subject:
    spec = f"{place}:{attribute}"
    factory = _attribute(spec, _imported(spec, place), attribute.removesuffix("()"))
    made = meta_copy(factory) if isinstance(factory, nn.Module) else _made(spec, factory)
    module, *rest = made if isinstance(made, tuple | list) and made else (made,)
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{spec} returned a {type(module).__name__}; expected an nn.Module, or a pair of one "
            "and its example inputs"
        )
    if lazy := [name for name, parameter in module.named_parameters() if is_lazy(parameter)]:
        raise InputError(
            f"{spec}: {lazy[0]} has no shape before the first call. Call the model once in that "
            "function, on torch.empty(SHAPE)."
        )
    plain = subject_of(settled(module), spec)
    return Exemplified(spec, plain.module, _example(rest), plain) if rest else plain


def _imported(spec: str, place: str) -> ModuleType:
    path = expanded(place)
    is_file = path.suffix == ".py" or len(path.parts) > 1
    if is_file and not (path := path.with_suffix(".py")).is_file():
        others = map(str, path.parent.glob("*.py"))
        raise InputError(f"{spec}: there is no file {path}.{_guess(str(path), others)}")
    if not is_file and not all(part.isidentifier() for part in place.split(".")):
        raise InputError(f"{spec}: expected timm, hf, a module or a .py file before the colon")
    # They stay there, as for a script, since a model may import its neighbours at any time.
    for folder in [Path.cwd(), *[path.resolve().parent] * is_file]:
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    arguments, sys.argv = sys.argv, [place]  # a script's own parser must not see our options
    try:
        return _run_file(path.resolve()) if is_file else import_module(place)
    except ModuleNotFoundError as error:
        if is_file or not f"{place}.".startswith(f"{error.name}."):
            raise InputError(
                f"{spec} needs {error.name}, which is missing{source_of(error)}"
            ) from None
        missing = str(error.name)
        raise InputError(f"{spec}: there is no module {missing}.{_near_modules(missing)}") from None
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{spec}: importing {place} failed{source_of(error)}: {cause(error)}"
        ) from error
    finally:
        sys.argv = arguments


def _run_file(path: Path) -> ModuleType:
    parts, root = [path.stem], path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        parts, root = [root.name, *parts], root.parent
    if len(parts) > 1 and all(part.isidentifier() for part in parts):  # for relative imports
        sys.path.append(str(root))
        return import_module(".".join(parts))
    name = f"snugfit_model_{path.stem}"  # its own name could be that of a module in use
    found = spec_from_file_location(name, path)
    assert found
    assert found.loader
    module = sys.modules[name] = module_from_spec(found)
    found.loader.exec_module(module)
    return module


def _near_modules(missing: str) -> str:
    parent = missing.rpartition(".")[0]
    if parent:
        within = pkgutil.iter_modules(
            getattr(sys.modules.get(parent), "__path__", []), f"{parent}."
        )
        return _guess(missing, (module.name for module in within))
    if missing.lower() in ("huggingface", "hub"):
        return " Did you mean hf?"
    return _guess(missing, ["hf", *(module.name for module in pkgutil.iter_modules())])


def _attribute(spec: str, module: ModuleType, path: str) -> Any:
    found: Any = module
    for name in path.split("."):
        if not hasattr(found, name):
            public = [other for other in dir(found) if not other.startswith("_")]
            own = [
                n for n, v in vars(module).items() if callable(v) and inspect.getmodule(v) is module
            ]
            guess = _guess(name, public) or (f" It has {', '.join(own[:10])}." if own else "")
            raise InputError(f"{spec}: there is no function or class {name!r} there.{guess}")
        found = getattr(found, name)
    return found


def _made(spec: str, factory: Any) -> Any:
    if not callable(factory):
        raise InputError(f"{spec} is a {type(factory).__name__}; expected a function or a class")
    try:
        return built_on_meta(factory)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{spec} failed{source_of(error)}: {cause(error)}.\nIt is called with no arguments, on "
            "the meta device. It should make the model, and not load its weights."
        ) from error


def _example(rest: list[Any]) -> Call:
    """Reads what follows the model: tensors, a tuple of arguments, a dict of keywords, or both."""
    kwargs = dict(rest.pop()) if isinstance(rest[-1], Mapping) else {}
    is_packed = len(rest) == 1 and isinstance(rest[0], tuple | list)
    return tuple(rest[0] if is_packed else rest), kwargs


def _guess(name: str, known: Iterable[str]) -> str:
    near = get_close_matches(name, list(known))
    return f" Did you mean {' or '.join(near)}?" if near else ""
