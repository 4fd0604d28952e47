"""The names that a flag goes by, and the suggestion for a name that is none of them."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches

import attrs

SHORT = {
    "-O": "--optimization-level",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}
SYNONYMS = {"--device-memory-utilization": "--gpu-memory-utilization"}
# Whether each word that may lead a switch's name turns its subject off.
NEGATES = {"enable": False, "use": False, "disable": True, "no": True, "skip": True, "without": True}


@attrs.frozen
class Names:
    known: Collection[str]  # in order of preference, for suggestions
    switches: Collection[str]
    refused: Collection[str]
    idle: Collection[str]
    aliases: Mapping[str, str] = attrs.Factory(dict)  # those of one command

    def resolve(self, typed: str) -> tuple[str, bool] | None:
        """The flag's full name, and whether `typed` is its negation. None if there is no such flag."""
        name = {**SHORT, **SYNONYMS, **self.aliases}.get(typed := typed.replace("_", "-"), typed)
        if name in self.known:
            return name, False
        if (opposite := _opposite(name)) in self.switches:
            return opposite, True
        if name.startswith("--no-") and (positive := self.resolve("--" + name[5:])):
            return positive[0], not positive[1]
        # vLLM takes any unique prefix, and recipes use that to drop whole words, as in `--tensor-parallel 2`.
        # An idle flag must be whole, or `--no-prefix-caching` would pass as `--prefix-caching-hash-algo`.
        match [known for known in self.known if known.startswith(name)]:
            case [whole] if whole.startswith(name + "-") and whole not in self.idle:
                return whole, False
        return None

    def suggestion(self, typed: str) -> str | None:
        """A flag that is accepted, and that says what `typed` seems to say and not the opposite."""
        subject, is_off = _subject(typed.replace("_", "-"))
        subjects = {short[1:]: name for short, name in SHORT.items()}
        subjects |= {_subject(name)[0]: name for name in reversed(list(self.known))}
        # Refused flags take part, or a misspelling of one would be taken for some unrelated flag.
        for match in get_close_matches(subject, subjects, n=1, cutoff=0.8):
            name = subjects[match]
            if name in self.refused or {subject[:4], match[:4]} == {"min-", "max-"}:
                return None
            if is_off == _subject(name)[1]:
                return name
            if name in self.switches:
                return _opposite(name)
        return None


def _opposite(name: str) -> str:
    """Of a switch."""
    if name.startswith("--enable-"):
        return name.replace("enable", "disable", 1)
    return name.replace("disable", "enable", 1) if name.startswith("--disable-") else "--no-" + name[2:]


def _subject(name: str) -> tuple[str, bool]:
    """A name without its leading words of `NEGATES`, even misspelt ones, and whether they turn it off."""
    words, is_off = re.sub("^-+", "", name).lower().split("-"), False
    while len(words) > 1 and (leading := get_close_matches(words[0], NEGATES, n=1, cutoff=0.8)):
        words, is_off = words[1:], is_off != NEGATES[leading[0]]
    return "-".join(words), is_off
