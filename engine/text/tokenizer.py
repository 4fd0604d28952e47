"""The model's tokenizer and chat template."""

import inspect
import re
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol

import attrs
import jinja2

from creche.engine.errors import InvalidRequestError, StartupError, first_line
from creche.engine.text.loading import load_pretrained
from creche.engine.text.prompts import Chat, plain_messages

PROBE = "turn-user"  # a message's content, to look for in what a template makes of it


@attrs.frozen
class Frame:
    """The special tokens that a tokenizer puts around one text, or around a pair."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    num_between_in_first: int = 0  # how many of `between` have the first text's token type

    @property
    def num_tokens(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class Tokenizer(Protocol):
    @property
    def digest(self) -> str:
        """A hash of everything that decides how it tokenizes text and renders chats."""

    @property
    def eos_token_ids(self) -> Sequence[int]: ...

    @property
    def max_token_length(self) -> int:
        """No token stands for more characters than this."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def frame(self, num_texts: int) -> Frame:
        """The special tokens around one text, or with `num_texts` of 2, around a pair."""

    def decode(self, token_ids: Sequence[int]) -> str: ...

    @property
    def chat_template(self) -> str:
        """The template's source, or an empty string if there is none."""

    def render(self, chat: Chat) -> str: ...

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text that has already begun. It may be part of a character."""

    def is_special(self, token_id: int) -> bool: ...


class HubTokenizer:
    """A transformers tokenizer. Loading, `encode` and `render` block; the rest is quick."""

    def __init__(
        self,
        folder: Path,
        chat_template: str | None = None,
        trust_remote_code: bool = False,
        hf_token: str | None = None,  # for code that the checkpoint takes from another repository
    ) -> None:
        self._tokenizer = load_pretrained(Path(folder), trust_remote_code, hf_token)
        self._backend = self._tokenizer.backend_tokenizer
        if chat_template is not None:
            self._tokenizer.chat_template = _read_template(chat_template)
        templates = self._tokenizer.chat_template or ""  # by name if there are several, such as `tool_use`
        self.chat_template: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = self._backend.get_added_tokens_decoder()
        self._special = {token_id for token_id, token in self._added.items() if token.special}
        decoder = self._backend.decoder.__getstate__() if self._backend.decoder else b""
        self._byte_level, self._byte_fallback = b'"ByteLevel"' in decoder, b'"ByteFallback"' in decoder
        self._anchor = self.encode("a", add_special_tokens=False)  # see `_find_bytes`
        self._bytes: dict[int, bytes] = {}
        self._frames: dict[int, Frame] = {}
        # A template variable with one of these names would be taken as an argument of `apply_chat_template`.
        self._reserved = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        # Some templates for models that see images read a content only as a list of parts.
        self._needs_parts = not self._shows(PROBE) and self._shows(_as_parts(PROBE))

        eos = self._tokenizer.eos_token_id
        self.eos_token_ids: Sequence[int] = [] if eos is None else [eos]
        self.max_token_length: int = max(map(len, self._backend.get_vocab()))
        settings = templates, self._tokenizer.special_tokens_map, self._backend.encode_special_tokens
        self.digest = sha256(self.to_json() + repr(settings).encode()).hexdigest()

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        """Adds `encode_special_tokens`, which the backend tokenizer leaves out of its own pickle."""
        return vars(self), self._backend.encode_special_tokens

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        vars(self).update(state[0])
        self._backend.encode_special_tokens = state[1]

    def to_json(self) -> bytes:
        """What its tokenizer.json would hold."""
        return str(self._backend.to_str()).encode()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch form lets go of the interpreter lock, so the event loop runs meanwhile.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def frame(self, num_texts: int) -> Frame:
        if (known := self._frames.get(num_texts)) is None:
            known = self._frames[num_texts] = self._find_frame(num_texts)
        return known

    def decode(self, token_ids: Sequence[int]) -> str:
        (text,) = self._backend.decode_batch([list(token_ids)], skip_special_tokens=False)
        return str(text)

    def render(self, chat: Chat) -> str:
        """Apply the chat template. transformers runs it in Jinja's sandboxed environment."""
        messages = plain_messages(chat.messages)
        if self._needs_parts:
            messages = [message | {"content": _as_parts(message["content"])} for message in messages]
        if self._tokenizer.chat_template is None:
            raise InvalidRequestError(
                "this model has no chat template: send a plain prompt, or start with --chat-template",
                "messages",
            )
        if reserved := sorted(self._reserved & chat.template_kwargs.keys()):
            raise InvalidRequestError(f"chat_template_kwargs may not set {reserved[0]}", "chat_template_kwargs")
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=chat.tools,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **chat.template_kwargs,
            )
        except Exception as error:  # a template is a program, and refuses by raising anything at all
            problem = first_line(error)[:300]
            raise InvalidRequestError(
                f"the chat template refused the messages: {problem}", "messages"
            ) from error
        return text

    def token_bytes(self, token_id: int) -> bytes:
        if (known := self._bytes.get(token_id)) is None:
            known = self._bytes[token_id] = self._find_bytes(token_id)
        return known

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special

    def _shows(self, content: object) -> bool:
        """Whether the template prints `PROBE` when it is given in this form."""
        try:
            chat = [{"role": "user", "content": content}]
            return PROBE in self._tokenizer.apply_chat_template(chat, tokenize=False)
        except Exception:  # there is no template, or it refuses
            return False

    def _find_frame(self, num_texts: int) -> Frame:
        """Encode a sample, and see where the tokenizer has added tokens of its own."""
        sample = self._backend.encode(*["a"] * num_texts)
        ids = tuple(sample.ids)
        in_texts = [at for at, is_added in enumerate(sample.special_tokens_mask) if not is_added]
        between = [at for at in range(in_texts[0], in_texts[-1]) if at not in in_texts]
        return Frame(
            before=ids[: in_texts[0]],
            between=tuple(ids[at] for at in between),
            after=ids[in_texts[-1] + 1 :],
            num_between_in_first=sum(sample.type_ids[at] == 0 for at in between),
        )

    def _find_bytes(self, token_id: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token_id)
        if piece is None:  # models pad their vocabularies
            return b""
        if token_id in self._special:
            return piece.encode()
        if self._byte_level:
            mapped = all(char in BYTE_BY_CHAR for char in piece)
            return bytes(BYTE_BY_CHAR[char] for char in piece) if mapped else piece.encode()
        if self._byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        # Decoders drop the space before a text's first word, so decode the token after another.
        before: str = self._backend.decode(self._anchor, skip_special_tokens=False)
        after: str = self._backend.decode([*self._anchor, token_id], skip_special_tokens=False)
        return after[len(before) :].encode()


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _read_template(given: str) -> str:
    """`given` is a file, or the template itself."""
    try:
        source = given if "{" in given else Path(given).expanduser().read_text(encoding="utf-8-sig")
        # Check only the syntax. Plain Jinja does not know transformers' `generation` tag, so strip it first.
        plain = re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source)
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except (OSError, UnicodeError, jinja2.TemplateSyntaxError) as error:
        raise StartupError(
            f"--chat-template must be a Jinja template or a UTF-8 file of one: {first_line(error)}"
        ) from error
    return source


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


BYTE_BY_CHAR = _byte_level_alphabet()
