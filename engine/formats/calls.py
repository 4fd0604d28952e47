"""The formats in which models write tool calls. One parser reads them all, and one grammar enforces them."""

import attrs

from creche.engine.formats import arguments
from creche.engine.formats.arguments import ReadArguments

OBJECT = '{"name": "$name", "arguments": $arguments}'


@attrs.frozen(kw_only=True)
class Tagged:
    """A call whose name stands outside any JSON: `before`, the name, its arguments, `after`."""

    before: str = ""
    name_ends: str  # any of these characters ends the name, and is the first that `read_arguments` sees
    read_arguments: ReadArguments
    after: str = ""


@attrs.frozen(kw_only=True)
class CallFormat:
    """After `opener` comes a call, or a list of them in square brackets, and then `closer`."""

    signs: tuple[str, ...]  # a chat template that has all of these asks for this format
    opener: str
    closer: str = ""
    anywhere: bool = True  # if not, calls are the start of the answer, and the opener may be left out
    has_objects: bool = False  # a call may be a JSON object with a name and arguments
    tagged: Tagged | None = None
    # How a grammar has the model write a call, with JSON for $arguments. The first is also for showing it how.
    spellings: tuple[str, ...]
    in_list: bool = False  # it is shown a call inside square brackets
    markers: tuple[str, ...] = ()  # what else may be a special token

    @property
    def example(self) -> str:
        call = f"[{self.spellings[0]}]" if self.in_list else self.spellings[0]
        return self.opener + call + self.closer if self.anywhere else call


_PYTHON = Tagged(name_ends="(", read_arguments=arguments.python)
_LLAMA3 = CallFormat(
    signs=('"parameters"',),
    opener="<|python_tag|>",
    anywhere=False,
    has_objects=True,
    spellings=(OBJECT.replace('"arguments"', '"parameters"'), OBJECT),
)
_PYTHONIC = CallFormat(
    signs=("[func_name1(",),
    opener="<|python_start|>",
    closer="<|python_end|>",
    anywhere=False,
    tagged=_PYTHON,
    spellings=("$name(**$arguments)",),
    in_list=True,
)
_QWEN3_XML = CallFormat(
    signs=("<tool_call>", "<function=", "<parameter="),
    opener="<tool_call>",
    closer="</tool_call>",
    tagged=Tagged(before="<function=", name_ends=">", read_arguments=arguments.xml, after="</function>"),
    spellings=("<function=$name>\n$arguments\n</function>",),
)
# gpt-oss's calls are messages on a channel, which channels.py reads.
CHANNELS = CallFormat(
    signs=("<|channel|>", "<|message|>"),
    opener="",
    anywhere=False,
    spellings=(
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        " to=functions.$name<|channel|>commentary json<|message|>$arguments",
    ),
    markers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
)

FORMATS = {  # by vLLM's names, in the order in which their signs are looked for
    "qwen3_coder": _QWEN3_XML,
    "qwen3_xml": _QWEN3_XML,
    "hermes": CallFormat(
        signs=("<tool_call>",),
        opener="<tool_call>",
        closer="</tool_call>",
        has_objects=True,
        spellings=(OBJECT,),
        in_list=True,
    ),
    "mistral": CallFormat(
        signs=("[TOOL_CALLS]",),
        opener="[TOOL_CALLS]",
        has_objects=True,
        tagged=Tagged(name_ends="[{", read_arguments=arguments.mistral),
        spellings=(OBJECT, "$name[ARGS]$arguments", "$name[CALL_ID]$id[ARGS]$arguments"),
        in_list=True,
        markers=("[CALL_ID]", "[ARGS]"),
    ),
    "gemma4": CallFormat(
        signs=("<|tool_call>", "call:"),
        opener="<|tool_call>",
        closer="<tool_call|>",
        tagged=Tagged(before="call:", name_ends="{", read_arguments=arguments.gemma),
        spellings=("call:$name$arguments",),
        markers=(arguments.GEMMA_QUOTE,),
    ),
    "openai": CHANNELS,
    "lfm2": attrs.evolve(
        _PYTHONIC,
        signs=("<|tool_call_start|>",),
        opener="<|tool_call_start|>",
        closer="<|tool_call_end|>",
        anywhere=True,
    ),
    "pythonic": _PYTHONIC,
    "llama4_pythonic": _PYTHONIC,
    "llama3_json": _LLAMA3,
    "llama4_json": _LLAMA3,
}
# Signs of formats that we do not read, and that could be taken for one that we do.
OTHER_SIGNS = "<arg_key>", "<invoke name=", "<function name=", "<function=", "<|START_ACTION|>", "<tool_calls>"


def detect_format(chat_template: str) -> str | None:
    shown = (name for name, known in FORMATS.items() if all(sign in chat_template for sign in known.signs))
    name = next(shown, None) if "tools" in chat_template else None
    is_generic = name in ("hermes", "llama3_json")
    return None if is_generic and any(sign in chat_template for sign in OTHER_SIGNS) else name
