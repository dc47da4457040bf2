"""Finds what `--model` names: one of timm's own models, a repository of the hub, or a folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import timm
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from snugfit.errors import InputError
from snugfit.slides.study.models.published import published

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class ModelSource(NamedTuple):
    name: str  # as the user gave it
    library: str  # "timm" or "transformers"
    location: str  # as that library takes it
    revision: str | None = None
    config: dict[str, Any] = {}  # noqa: RUF012 (a tuple)
    arguments: dict[str, Any] = {}  # noqa: RUF012 that timm needs beside those of the config
    mpp: float | None = None  # that it was trained at, if that is known


def find_model(name: str) -> ModelSource:
    """Reads a model's configuration, and none of its weights."""
    scheme, _, rest = name.partition(":")
    is_on_hub = scheme in ("hf-hub", "hf_hub")
    if ":" not in name and "/" not in name and timm.is_model(name):
        return ModelSource(name, "timm", name)
    folder = Path(rest if scheme == "local-dir" else name).expanduser()
    place, _, revision = (rest if is_on_hub else name).partition("@")
    with explained(name):
        if not is_on_hub and folder.is_dir():
            place, revision, path = str(folder.absolute()), "", folder / "config.json"
            for_timm = f"local-dir:{place}"
            if not path.is_file():
                raise InputError(f"--model {name}: that folder has no config.json")
        elif is_on_hub or (len(folder.parts) == 2 and not folder.parent.exists()):
            found = huggingface_hub.hf_hub_download(place, "config.json", revision=revision or None)
            path, for_timm = Path(found), f"hf-hub:{rest or name}"
        else:
            raise InputError(f"--model {name}: timm has no such model, and there is no such folder")
        config = json.loads(path.read_bytes())
        arguments, mpp = published(Path(place).name)
        mpp = float(config.get("mpp") or mpp or 0) or None
    if "architecture" in config:
        return ModelSource(name, "timm", for_timm, None, config, arguments, mpp)
    if "model_type" not in config:
        raise InputError(f"--model {name}: its config.json is neither timm's nor transformers'")
    return ModelSource(name, "transformers", place, revision or None, config, {}, mpp)


@contextmanager
def explained(name: str, advice: str = "") -> Iterator[None]:
    """Turns an error of the hub's client, of a file's reader or of a model into an `InputError`."""
    try:
        yield
    except (InputError, ModuleNotFoundError):
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, RepositoryNotFoundError):
            cause = cause.__cause__
        said = " ".join(str(getattr(cause, "server_message", None) or cause or error).split())[:400]
        if isinstance(cause, GatedRepoError):
            told = f'it is gated. The hub says: "{said}" Ask for access on its page, and {_LOG_IN}.'
        elif cause:
            told = f'the hub has no such model, and says: "{said}" If it is private, {_LOG_IN}.'
        else:
            told = f"it could not be loaded ({said}).{advice}"
        raise InputError(f"--model {name}: {told}") from None
