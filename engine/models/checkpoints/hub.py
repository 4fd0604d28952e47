"""Where a model's files are: in a folder, or on the Hugging Face hub and in its cache."""

import glob
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import attrs

from creche.engine.errors import StartupError, first_line
from creche.engine.options import Options

SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken")
TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
MODULE_CONFIGS = "[0-9]*_*/config.json"  # sentence-transformers' folders, such as 1_Pooling


@attrs.frozen
class Repository:
    name: str  # as the user gave it
    folder: Path  # it holds the small files, and any weights that have been fetched
    files: frozenset[str]  # all that can be had, fetched or not
    on_hub: bool = False
    outage: str | None = None  # why the hub gave no answer, if only its cache is in use


def open_repository(
    name: str, options: Options, what: str = "model", marker: str = "config.json"
) -> Repository:
    """Blocks while it downloads everything but the weights. Messages call it `what`, which has `marker`."""
    local = Path(name).expanduser()
    if not name or local.is_file():
        raise StartupError(f"{name!r} is not a {what}: give a hub name, or the folder that holds {marker}")
    if local.is_dir():
        return Repository(name, local.resolve(), _files_in(local))

    from huggingface_hub import HfApi  # slow to import, and a folder does not need it

    token = token_of(options)
    try:
        files = HfApi().list_repo_files(name, revision=options.revision, token=token)
    except Exception as error:
        return _open_cached(name, options, error, what)
    patterns = [*SMALL_FILES, "*.py"] if options.trust_remote_code else SMALL_FILES
    nested = [*TEMPLATE_FILES, MODULE_CONFIGS]
    small = [file for file in files if _matches(file, nested if "/" in file else patterns)]
    return Repository(name, _download(name, options, small, show_bar=False), frozenset(files), on_hub=True)


def fetch(repository: Repository, names: Sequence[str], options: Options) -> tuple[Path, ...]:
    """The paths of some of its files. Blocks while it downloads those that are not here yet."""
    paths = tuple(repository.folder / name for name in names)
    if repository.on_hub and not all(path.is_file() for path in paths):
        # A snapshot's folder is named after its commit, so this gets the files of the same revision.
        pinned = attrs.evolve(options, revision=repository.folder.name)
        _download(repository.name, pinned, names, show_bar=options.use_tqdm_on_load)
    return paths


def check_cached(repository: Repository, patterns: Sequence[str], options: Options) -> None:
    """Refuse a cache that lacks one of these files although the repository has it, as far as it remembers."""
    if repository.outage is None:
        return
    from huggingface_hub.errors import LocalEntryNotFoundError

    for pattern in patterns:
        try:
            _cached_folder(repository.name, attrs.evolve(options, revision=repository.folder.name), [pattern])
        except LocalEntryNotFoundError as error:
            raise not_cached(repository, pattern) from error


def not_cached(repository: Repository, what: str) -> StartupError:
    return StartupError(
        f"the cached copy of {repository.name} lacks {what}, and the hub gave no answer "
        f"({repository.outage}): start once with the hub in reach"
    )


def token_of(options: Options) -> str | None:
    """`--hf-token`, checked first, since the HTTP client would quote a header that it cannot send."""
    token = (options.hf_token or "").strip()
    if not all("!" <= char <= "~" for char in token):
        raise StartupError("--hf-token holds a space or another character that no token has: copy it again")
    return token or None


def _open_cached(name: str, options: Options, cause: Exception, what: str) -> Repository:
    """Whatever the cache holds. Another program may have filled it, with only the files that it needed."""
    try:
        folder = _cached_folder(name, options, [])
    except Exception:
        raise _refusal(name, options, cause, what) from _shown(cause, options)
    return Repository(name, folder, _files_in(folder), on_hub=True, outage=_redacted(cause, options))


def _cached_folder(name: str, options: Options, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(
            name,
            revision=options.revision,
            cache_dir=options.download_dir,
            allow_patterns=patterns,
            local_files_only=True,
        )
    )


def _download(name: str, options: Options, files: Sequence[str], *, show_bar: bool) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class NoBar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs["disable"] = True
            super().__init__(*args, **kwargs)

    try:
        folder = snapshot_download(
            name,
            revision=options.revision,
            cache_dir=options.download_dir,
            token=token_of(options),
            allow_patterns=[glob.escape(file) for file in files],
            tqdm_class=None if show_bar else NoBar,
        )
    except Exception as error:
        raise _refusal(name, options, error) from _shown(error, options)
    return Path(folder)


def _refusal(name: str, options: Options, error: Exception, what: str = "model") -> StartupError:
    from huggingface_hub import errors

    if isinstance(error, errors.HFValidationError):
        return StartupError(f"{what} {name!r} is neither a folder nor a hub name such as org/model")
    if isinstance(error, errors.GatedRepoError):
        remedy = "with the account of --hf-token" if options.hf_token else "and set HF_TOKEN"
        return StartupError(f"{what} {name!r} is gated: accept its terms on the hub {remedy}")
    if isinstance(error, errors.RevisionNotFoundError):
        return StartupError(f"{what} {name!r} has no revision {options.revision!r}: check --revision")
    return StartupError(
        f"{what} {name!r} is not a folder and could not be fetched from the hub; check the name, "
        f"{'--hf-token' if options.hf_token else 'HF_TOKEN'} and the network ({_redacted(error, options)})"
    )


def _shown(error: Exception, options: Options) -> Exception | None:
    """The cause to chain to a refusal: none, if a traceback would show the token in it."""
    token = token_of(options)
    return None if token and token in str(error) else error


def _redacted(error: Exception, options: Options) -> str:
    token = token_of(options)
    return first_line(error).replace(token, "***") if token else first_line(error)


def _files_in(folder: Path) -> frozenset[str]:
    return frozenset(path.name for path in folder.glob("*") if path.is_file())


def _matches(file: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(file, pattern) for pattern in patterns)
