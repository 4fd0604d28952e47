"""The page, with its style and scripts written into it, so that it is one request behind any proxy or key."""

import base64
import hashlib
import re
from functools import cache, partial
from importlib import resources

REFERENCES = {"style": r'<link rel="stylesheet" href="(.+?)">', "script": r'<script src="(.+?)"></script>'}


@cache
def read_page() -> tuple[str, str]:
    """The HTML and its Content-Security-Policy: only its own code runs, and no other page can frame it."""
    html = _read("page.html")
    policy = "default-src 'none'; img-src data:; connect-src 'self'; frame-ancestors 'none'"
    for tag, reference in REFERENCES.items():
        policy += f"; {tag}-src " + " ".join(_digest(_read(name)) for name in re.findall(reference, html))
        html = re.sub(reference, partial(_inline, tag), html)
    return html, policy


def _inline(tag: str, reference: re.Match[str]) -> str:
    return f"<{tag}>{_read(reference[1])}</{tag}>"


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _read(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")
