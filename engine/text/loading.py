"""Loading a tokenizer through transformers, and giving the real cause when one does not load."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from creche.engine.errors import StartupError, first_line

VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
MAX_PLACEHOLDERS = 8  # the ordinary tokens in a tokenizer that was given no vocabulary, such as T5's "▁"
ELSEWHERE = "give --tokenizer a model or a folder that has a tokenizer.json"


def load_pretrained(folder: Path, trust_remote_code: bool, token: str | None) -> Any:
    """A transformers tokenizer that has a `backend_tokenizer`, from the tokenizers library."""
    from transformers import AutoTokenizer, TokenizersBackend  # takes seconds

    try:
        if _is_tekken(folder):
            tokenizer = _from_tekken(folder)
        elif _settings(folder).get("tokenizer_class") == "MistralCommonBackend":
            tokenizer = TokenizersBackend.from_pretrained(folder)
        else:
            # Where mistral-common is installed, transformers would prefer its tokenizer, which has no backend.
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code, token=token, mistral_format=False
            )
        tokenizer.chat_template = tokenizer.chat_template or _processor_template(folder)
    except Exception as error:
        raise _refusal(folder, trust_remote_code, first_line(error)) from error
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise StartupError(
            f"the tokenizer in {folder} is a {type(tokenizer).__name__}, which the tokenizers library does not "
            f"run: {ELSEWHERE}"
        )
    # For many models, transformers makes up a tokenizer of special tokens alone if it finds no vocabulary.
    is_empty = backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()) + MAX_PLACEHOLDERS
    if is_empty and not (folder / "tokenizer.json").is_file():
        raise _refusal(folder, trust_remote_code, "its vocabulary is empty")
    return tokenizer


def _processor_template(folder: Path) -> Any:
    """A checkpoint with a vision tower may keep its template where only transformers' processor looks."""
    return _settings(folder, "chat_template.json").get("chat_template")


def _is_tekken(folder: Path) -> bool:
    return (folder / "tekken.json").is_file() and not (folder / "tokenizer.json").is_file()


def _from_tekken(folder: Path) -> Any:
    """`AutoTokenizer` can convert Mistral's file too, but then knows no BOS, no EOS and no chat template."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    template = _settings(folder).get("chat_template")
    tokenizer: Any = convert_tekken_tokenizer(str(folder / "tekken.json"), template)
    tokenizer.add_bos_token = True  # to a plain prompt, as mistral-common does
    return tokenizer


def _refusal(folder: Path, trust_remote_code: bool, problem: str) -> StartupError:
    has_own_format = trust_remote_code and any(folder.glob("tokeniz*.py"))
    if not (has_own_format or any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES)):
        return StartupError(
            f"{folder} has no tokenizer files that transformers reads: add them, or {ELSEWHERE}"
        )
    if not (folder / "tokenizer.json").is_file():
        name, packages = _converter(folder)
        if lacking := [package for package, module in packages.items() if not _is_installed(module)]:
            return StartupError(
                f"the tokenizer in {folder} is only in {name}, which takes more to read: "
                f"run `pip install {' '.join(lacking)}`, or {ELSEWHERE}"
            )
    if not trust_remote_code and "custom code" in problem:
        return StartupError(
            f"the tokenizer in {folder} needs the checkpoint's own code: read it, then give --trust-remote-code"
        )
    return StartupError(f"cannot load a tokenizer from {folder}: {problem}")


def _converter(folder: Path) -> tuple[str, dict[str, str]]:
    """The file that transformers would convert, and the packages that it needs for that, with their modules."""
    if _is_tekken(folder):
        return "tekken.json", {"mistral-common": "mistral_common"}
    for file in sorted([*folder.glob("*.model"), *folder.glob("*.tiktoken")]):
        # Two formats share the name. SentencePiece's is a protocol buffer, and tiktoken's is lines of base64.
        with file.open("rb") as opened:
            if opened.read(1) == b"\n":
                return file.name, {"sentencepiece": "sentencepiece", "protobuf": "google.protobuf"}
        return file.name, {"tiktoken": "tiktoken"}
    return "", {}


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # its parent is missing too
        return False


def _settings(folder: Path, name: str = "tokenizer_config.json") -> dict[str, Any]:
    file = folder / name
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}
