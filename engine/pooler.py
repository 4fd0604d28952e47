"""What a pooling model makes of a prompt. The checkpoint decides it; the door and the worker read it."""

from typing import Literal

import attrs

Task = Literal["embed", "classify"]
Method = Literal["cls", "mean", "max", "last"]
HostActivation = Literal["normalize", "softmax", "sigmoid"]


@attrs.frozen(kw_only=True)
class Pooler:
    task: Task
    method: Method  # how the tokens' states become one
    width: int  # of the vector that the worker gives: an embedding's size, or the number of labels
    bidirectional: bool = False  # each token attends to all the others
    has_token_types: bool = False  # it is told which text of a pair each token is in
    activation: HostActivation | None = None  # applied unless a request declines
    labels: tuple[str, ...] = ()
    dimensions: tuple[int, ...] = ()  # the only sizes that an embedding may be cut to, if the checkpoint says
    prefix: str = ""  # goes before each text
    lowercase: bool = False  # texts are lowered before they are tokenized

    @property
    def needs_whole_prompt(self) -> bool:
        """Otherwise a prompt may be computed in chunks, and its prefix may come from the cache."""
        return self.bidirectional or self.method != "last"
