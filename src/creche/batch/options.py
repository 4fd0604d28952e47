"""The options of `creche run-batch`, beside the server's and the engine's."""

from typing import ClassVar

import attrs

from creche.engine import checks
from creche.engine.options import OptionGroup, option


@attrs.frozen(kw_only=True)
class BatchOptions(OptionGroup):
    SECTIONS: ClassVar = {"input_file": "Batch"}

    input_file: str | None = option(None, checks.text(4096), "The requests, in OpenAI's batch format.")
    output_file: str | None = option(
        None, checks.text(4096), "The answers. If it has some already, the run goes on from there."
    )
