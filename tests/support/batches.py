"""Running a batch file on the simulated engine, and reading what it wrote."""

import json

from creche.batch.input import open_input
from creche.batch.origin import Origin
from creche.batch.output import open_output
from creche.batch.run import run_lines
from creche.fuzz import open_simulated_engine
from creche.http.options import ServerOptions
from creche.http.service import Service

HELLO = [{"role": "user", "content": "hello"}]
# What two runs of one line may differ in.
INCIDENTAL = {"id", "request_id", "created", "created_at", "usage"}


def line(url="/v1/completions", custom_id="a", **body):
    body = {"prompt": "café", "max_tokens": 6} | body if url == "/v1/completions" else body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def mixed_lines():
    """Every API that samples, with no seed, and lines that fail."""
    return [
        text
        for size in (5, 2)
        for text in (
            line(max_tokens=size, ignore_eos=True),
            line("/v1/chat/completions", messages=HELLO, max_tokens=size, n=2),
            "",
            line("/v1/responses", input="hello", max_output_tokens=size),
            line("/v1/messages", messages=HELLO, max_tokens=size),
            "{oops",
        )
    ]


def save(folder, lines):
    (folder / "in.jsonl").write_text("".join(f"{text}\n" for text in lines), encoding="utf-8")
    return folder


async def run(folder, *, http=None, on_row=lambda engine, output: None, **options):
    """From in.jsonl to out.jsonl."""
    server = ServerOptions(disable_log_requests=True, **http or {})
    with (
        open_input(folder / "in.jsonl", server.max_body_bytes) as source,
        open_output(folder / "out.jsonl", source) as output,
    ):
        output.resume(origin := Origin(source.digest, "model", "settings"))
        async with open_simulated_engine(**options) as engine:
            await run_lines(
                Service("m", server), engine, source, output, origin, lambda: on_row(engine, output)
            )
    return rows_in(folder)


def rows_in(folder):
    return [json.loads(data) for data in (folder / "out.jsonl").read_bytes().splitlines()]


def in_order(rows):
    return sorted(rows, key=lambda row: row["line"])


def answers(rows):
    def essence(value):
        if isinstance(value, dict):
            return {key: essence(item) for key, item in value.items() if key not in INCIDENTAL}
        return list(map(essence, value)) if isinstance(value, list) else value

    return essence(in_order(rows))
