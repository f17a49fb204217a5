"""The files of a model in Hugging Face's format: in a folder, or on the Hub as `hf:NAME`."""

from functools import cache
from pathlib import Path

from minitrain.errors import UsageError, import_extra

HUB = "hf:"


def model_file(source: str | Path, name: str) -> Path | None:
    """Where the file is on disk, or None if the model has no such file."""
    if str(source).startswith(HUB):
        return _from_hub(str(source), name)
    return Path(source, name) if Path(source, name).is_file() else None


@cache  # Every call would ask the Hub whether the file has changed.
def _from_hub(source: str, name: str) -> Path | None:
    """huggingface_hub downloads under a lock: of ranks that share its cache, one fetches and the others wait."""
    hub = import_extra("huggingface_hub", source)
    try:
        return Path(hub.hf_hub_download(source.removeprefix(HUB), name))
    except hub.errors.LocalEntryNotFoundError as error:
        raise UsageError(
            f"could not download {name} of {source} ({_first_line(error.__cause__ or error)}), and it is not in "
            "the cache. Check the name and the network, or name a folder that holds the model's files"
        ) from error
    except hub.errors.EntryNotFoundError:
        return None
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError) as error:
        raise UsageError(
            f"there is no model {source}, or it is private; a name looks like hf:openai-community/gpt2"
        ) from error
    except Exception as error:  # Its HTTP library's errors come through, and differ from version to version.
        raise UsageError(f"could not download {name} of {source}: {_first_line(error)}") from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
