"""The files of a model in Hugging Face's format: in a folder, or on the Hub as `hf:NAME` or `hf:NAME@REVISION`.

huggingface_hub downloads under a lock: of ranks that share its cache, one fetches and the others wait.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from tqdm import tqdm

from minitrain.errors import UsageError, import_extra
from minitrain.runs.folder import CONFIG

HUB = "hf:"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS, CHAT_TEMPLATE = "special_tokens_map.json", "chat_template.jinja"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_FILES = (TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE, GENERATION_CONFIG)


def local_folder(source: str | Path) -> Path:
    """The folder that has the model's small files. `model_file` fetches the large ones."""
    return _snapshot(str(source)) if str(source).startswith(HUB) else Path(source)


def revision_of(source: str | Path) -> str | None:
    """The commit that all files of a model on the Hub come from."""
    return local_folder(source).name if str(source).startswith(HUB) else None


def model_file(source: str | Path, name: str) -> Path:
    """Where a file that the model must have is on disk."""
    path = local_folder(source) / name
    if str(source).startswith(HUB) and not path.is_file():
        with _downloading(str(source)) as (hub, repository, _):
            hub.hf_hub_download(repository, name, revision=revision_of(source))
    if not path.is_file():
        raise UsageError(f"{source} has no {name}; in transformers, model.save_pretrained(FOLDER) writes it")
    return path


@cache  # Every call would ask the Hub for its latest commit.
def _snapshot(source: str) -> Path:
    small = [CONFIG, WEIGHTS_INDEX, *TOKENIZER_FILES]
    with _downloading(source) as (hub, repository, revision):
        return Path(
            hub.snapshot_download(repository, revision=revision, allow_patterns=small, tqdm_class=_NoBar)
        )
    raise UsageError(f"there is no model {source}")


@contextmanager
def _downloading(source: str) -> Iterator[tuple[ModuleType, str, str | None]]:
    """The library, the repository and the revision. A file that the repository lacks is no error here."""
    hub = import_extra("huggingface_hub", source)
    repository, _, revision = source.removeprefix(HUB).partition("@")
    try:
        yield hub, repository, revision or None
    except hub.errors.LocalEntryNotFoundError as error:
        raise UsageError(
            f"could not download {source} ({_first_line(error.__cause__ or error)}), and it is not in the "
            "cache. Check the name and the network, or name a folder that holds the model's files"
        ) from error
    except hub.errors.EntryNotFoundError:
        pass
    except hub.errors.GatedRepoError as error:
        raise UsageError(
            f"{source} is gated: accept its terms at https://huggingface.co/{repository}, and set HF_TOKEN "
            "to an access token of that account"
        ) from error
    except hub.errors.RevisionNotFoundError as error:
        raise UsageError(f"{HUB}{repository} has no branch, tag or commit {revision!r}") from error
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError) as error:
        raise UsageError(
            f"there is no model {source}, or it is private; a name looks like hf:openai-community/gpt2"
        ) from error
    except Exception as error:  # Its HTTP library's errors come through, and differ from version to version.
        raise UsageError(f"could not download {source}: {_first_line(error)}") from error


class _NoBar(tqdm):  # type: ignore[type-arg]
    """Every rank would draw a progress bar for the small files, even if they are in the cache."""

    def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
