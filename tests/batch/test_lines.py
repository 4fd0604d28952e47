"""What each line of a batch gets."""

import json
from types import SimpleNamespace

import pytest
from quart_trio.wrappers import TrioResponse

from creche import Sampling
from creche.batch.errors import BatchError
from creche.fuzz.simulator.model import ByteTokenizer
from creche.http import app
from creche.http.transport.encoding import json_response, sliced_response
from support.batches import HELLO, answers, in_order, line, mixed_lines, run, save
from support.simulated import solo

pytestmark = pytest.mark.usefixtures("autojump_clock")


def texts(rows):
    return [row["response"]["body"]["choices"][0]["text"] for row in in_order(rows)]


async def test_a_row_has_openais_shape_and_the_answer_that_the_request_gets_alone(tmp_path):
    (row,) = await run(save(tmp_path, [line(custom_id="first", seed=7)]))
    response = row["response"]
    assert (row["custom_id"], row["line"], row["error"], response["status_code"]) == ("first", 1, None, 200)
    assert row["id"].startswith("batch_req_") and response["request_id"] == response["body"]["id"]
    assert texts([row]) == [ByteTokenizer().decode(solo("café", Sampling(seed=7, max_tokens=6)))]


async def test_each_api_samples_by_the_line_and_the_runs_seed(tmp_path):
    lines = [text for text in mixed_lines()[:5] if text]
    runs = []
    for seed in (None, 0, 1):
        (tmp_path / "out.jsonl").unlink(missing_ok=True)
        rows = answers(await run(save(tmp_path, lines * 2), seed=seed))
        assert not any(row["error"] for row in rows)
        runs.append([row["response"] for row in rows])
    assert runs[0] == runs[1]
    assert all(a != b for a, b in zip(runs[1], runs[2], strict=True))
    assert all(a != b for a, b in zip(runs[0][:4], runs[0][4:], strict=True))  # copies of a line


async def test_a_bad_line_gets_an_error_with_its_number_and_the_rest_go_on(tmp_path):
    good = json.loads(line())
    cases = [
        ("{oops", "invalid_json_line", "malformed"),
        ("[1]", "invalid_json_line", "one JSON object"),
        ('{"body":' + "[" * 1000, "invalid_json_line", "one JSON object"),
        (line(prompt="caf\udce9"), "invalid_json_line", "not UTF-8"),
        (line(prompt="x" * 5000), "too_large", "--max-body-bytes"),
        (line(prompt="é" * 1500), "too_large", "--max-body-bytes"),
        (json.dumps(good | {"method": "GET"}), "invalid_method", "POST"),
        (json.dumps(good | {"max_tokens": 3}), "invalid_request", "'max_tokens'"),
        (json.dumps(good | {"body": "text"}), "invalid_request", "body must be"),
        ("{}", "invalid_url", "/v1/chat/completions"),
        *((line(url), "invalid_url", url) for url in ("/v1/nothing", "/pause", "/ping", "/v1/models")),
        (line(stream=True), "invalid_request", "streamed"),
        (line(model="other"), "model_not_found", "'other'"),
        (line(temperature=-1), "invalid_request_error", "temperature"),
        (line("/v1/messages", messages=HELLO), "invalid_request_error", "max_tokens"),
        (line(max_tokens=500, ignore_eos=True, timeout=0.001), "timeout", "0.001 s"),
    ]
    text = "".join(f"{bad}\n\n{line()}\n" for bad, _, _ in cases)
    (tmp_path / "in.jsonl").write_bytes(text.encode(errors="surrogateescape"))
    rows = in_order(await run(tmp_path, http={"max_body_bytes": 2048}))
    for place, (row, (_, code, words)) in enumerate(zip(rows[::2], cases, strict=True)):
        assert (row["line"], row["error"]["code"]) == (3 * place + 1, code)
        assert row["error"]["message"].startswith(f"line {row['line']}: ") and words in row["error"]["message"]
    assert [row["error"] for row in rows[1::2]] == [None] * len(cases)
    assert [row["response"]["status_code"] for row in rows[::2][-4:]] == [404, 400, 400, 504]


async def test_custom_id_is_only_a_label_and_method_and_version_may_be_left_out(tmp_path):
    bare = json.dumps({"url": "/completions", "body": {"prompt": "a"}})
    rows = in_order(await run(save(tmp_path, [line(), line(), line(custom_id=7), bare])))
    assert [(row["custom_id"], row["error"]) for row in rows] == [(id, None) for id in ("a", "a", 7, None)]


@pytest.mark.parametrize(
    "spell",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", " \n\ufeff").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("é", "\\u00e9").replace(": ", ":").encode(),
    ],
)
async def test_a_file_as_people_save_it_gets_the_same_answers(tmp_path, spell):
    expected = answers(await run(save(tmp_path, [line(custom_id="é"), "", line(prompt="a\u2028b"), "{oops"])))
    (tmp_path / "in.jsonl").write_bytes(spell((tmp_path / "in.jsonl").read_bytes().decode()))
    (tmp_path / "out.jsonl").unlink()
    assert answers(await run(tmp_path)) == expected and len(expected) == 3


@pytest.mark.parametrize("text", ["id,prompt\n1,a\n", json.dumps([json.loads(line())], indent=2)])
async def test_a_file_of_another_kind_is_refused_whole(tmp_path, text):
    with pytest.raises(BatchError, match=r"a JSON object on each line, and has none\. On line 1"):
        await run(save(tmp_path, [text]))
    assert not (tmp_path / "out.jsonl").exists()


async def test_a_new_api_works_with_no_code_of_its_own_and_cannot_spoil_the_file(tmp_path, monkeypatch):
    def add_routes(app, service):
        @app.post("/new")
        async def new():
            return json_response({"new": True})

        @app.post("/bytes")
        async def raw():
            return TrioResponse(b"\xff\n", content_type="application/octet-stream")

        @app.post("/broken")
        async def broken():
            return await sliced_response(b" " * (100_000 // size) for size in (1, 1, 0))

    monkeypatch.setattr(app, "APIS", (*app.APIS, SimpleNamespace(add_routes=add_routes)))
    rows = in_order(await run(save(tmp_path, [line("/new"), line("/bytes"), line("/broken")])))
    assert [row["response"]["status_code"] for row in rows] == [200, 400, 500]
    assert rows[0]["response"]["body"] == {"new": True}


async def test_a_slow_line_holds_up_no_other_and_few_lines_are_read_ahead(tmp_path):
    lines = [line(max_tokens=60, ignore_eos=True), *[line(max_tokens=2, ignore_eos=True)] * 40]
    sizes = []
    rows = await run(
        save(tmp_path, lines),
        max_num_seqs=4,
        on_row=lambda engine, output: sizes.append(len(engine.status().requests)),
    )
    assert rows[-1]["line"] == 1 and len(rows) == 41
    assert min(sizes[:30]) >= 4 and max(sizes) <= 8


@pytest.mark.parametrize(
    "body, limits",
    [
        ({"n": 3}, {"max_num_queued_reqs": 4}),
        ({"user": "x" * 50_000}, {"http": {"max_buffered_bytes": 1 << 20}}),
        ({"n": 30}, {"http": {"max_buffered_bytes": 1 << 20}}),
    ],
)
async def test_a_full_queue_or_budget_is_no_lines_error(tmp_path, body, limits):
    rows = await run(save(tmp_path, [line(max_tokens=1, **body)] * 12), **limits)
    assert [row["error"] for row in rows] == [None] * 12


async def test_the_first_error_is_that_of_the_earliest_line_whichever_is_written_first(tmp_path):
    outputs = []
    lines = [line(), line(max_tokens=10**6), "{oops"]
    rows = await run(save(tmp_path, lines), on_row=lambda engine, output: outputs.append(output))
    assert [row["line"] for row in rows if row["error"]] == [3, 2]
    assert outputs[-1].first_error[1].startswith("line 2")
