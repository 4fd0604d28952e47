"""However a run ends, the next goes on from there, and only with its own output."""

import errno
import os
import shutil
from io import FileIO
from itertools import accumulate
from pathlib import Path

import attrs
import msgspec
import pytest
import trio

from creche import Options
from creche.batch.errors import BatchError
from creche.batch.input import open_input
from creche.batch.lines import Line
from creche.batch.origin import MAY_DIFFER, Origin, model_digest, settings_digest
from creche.batch.output import open_output
from creche.engine.models.checkpoints.checkpoint import Checkpoint, find_checkpoint
from creche.engine.models.config import GenerationConfig, ModelConfig, Rope
from creche.fuzz import Faults
from creche.http.options import ServerOptions
from support.adapters import save_adapter
from support.batches import answers, line, mixed_lines, rows_in, run, save

pytestmark = pytest.mark.usefixtures("autojump_clock")
VERSION_1 = Path(__file__).parents[1] / "fixtures/batch"  # written by the first release: never make it again


@pytest.fixture
async def unbroken(tmp_path):
    """The answers of a whole run, whose output is then moved to whole.jsonl."""
    rows = await run(save(tmp_path, mixed_lines()))
    (tmp_path / "out.jsonl").rename(tmp_path / "whole.jsonl")
    return answers(rows)


async def test_killed_at_any_point_of_any_row_it_goes_on_to_the_same_answers(tmp_path, unbroken):
    """Rows are only appended, so what a kill leaves is a prefix of a whole output."""
    whole = (tmp_path / "whole.jsonl").read_bytes()
    ends = list(accumulate(map(len, whole.splitlines(keepends=True)), initial=0))
    for size in sorted({max(end + offset, 0) for end in ends for offset in (-100, -1, 0)}):
        (tmp_path / "out.jsonl").write_bytes(whole[:size])
        assert answers(await run(tmp_path, max_num_seqs=1 + size % 5)) == unbroken
        assert (tmp_path / "out.jsonl").read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])


async def test_a_cut_at_every_byte_keeps_just_the_whole_rows(tmp_path, unbroken):
    whole = b"".join((tmp_path / "whole.jsonl").read_bytes().splitlines(keepends=True)[:2])
    with open_input(tmp_path / "in.jsonl", 1 << 20) as source:
        for size in range(1, len(whole)):
            zeros = bytes(size % 2 * 9)  # as after a power cut
            (tmp_path / "out.jsonl").write_bytes(whole[:size] + zeros)
            with open_output(tmp_path / "out.jsonl", source) as output:
                output.resume(Origin(source.digest, "model", "settings"))
            assert (tmp_path / "out.jsonl").read_bytes() == whole[: whole.rfind(b"\n", 0, size) + 1]
            assert output.num_rows == whole[:size].count(b"\n")


async def test_cancelled_after_each_row_it_leaves_no_error_for_the_lines_under_way(tmp_path, unbroken):
    for _ in unbroken:
        with trio.CancelScope() as scope:
            await run(tmp_path, on_row=lambda engine, output: scope.cancel())
        assert scope.cancelled_caught or len(rows_in(tmp_path)) == len(unbroken)
    assert answers(rows_in(tmp_path)) == unbroken


@pytest.mark.parametrize("num_rows", [1, 4, 7])
async def test_an_engine_that_fails_for_good_leaves_no_error_rows(tmp_path, unbroken, num_rows):
    faults = Faults()

    def on_row(engine, output):
        if output.num_rows == num_rows:
            faults.kill_worker()

    with pytest.raises(BatchError, match="the engine cannot go on"):
        await run(tmp_path, wrap=faults, max_restarts=0, max_num_seqs=2, on_row=on_row)
    assert num_rows <= len(rows_in(tmp_path)) < len(unbroken)
    assert answers(await run(tmp_path)) == unbroken


async def test_a_line_that_is_blamed_for_crashes_has_a_row_only_once_the_run_ends(tmp_path):
    def poisoned():
        faults = Faults()
        faults.poison(list(b"bad"))
        return faults

    def stop_once_blamed(engine, output):
        if not output.num_rows:
            scope.cancel()

    save(tmp_path, [line(prompt="bad"), line(max_tokens=40, ignore_eos=True)])
    with trio.CancelScope() as scope:
        await run(tmp_path, wrap=poisoned(), on_row=stop_once_blamed)
    assert scope.cancelled_caught and rows_in(tmp_path) == []
    rows = answers(await run(tmp_path, wrap=poisoned()))
    assert [row["response"]["status_code"] for row in rows] == [500, 200]


@pytest.mark.parametrize("room", [0, 100, 2000])
async def test_a_full_disk_stops_the_run_even_if_it_has_room_again(tmp_path, unbroken, monkeypatch, room):
    class Filling(FileIO):
        has_failed = False

        def write(self, data):
            if self.has_failed:
                return super().write(data)
            if (left := room - os.fstat(self.fileno()).st_size) > 0:
                return super().write(data[:left])
            self.has_failed = True
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(BatchError, match=r"cannot write .*: No space left"):
        patch.setattr("creche.batch.output.FileIO", Filling)
        await run(tmp_path)
    assert (tmp_path / "out.jsonl").stat().st_size == room
    assert answers(await run(tmp_path)) == unbroken


async def test_the_lines_whose_rows_were_removed_run_again(tmp_path, unbroken):
    kept = (tmp_path / "whole.jsonl").read_bytes().splitlines()[::2]
    (tmp_path / "out.jsonl").write_bytes(b"\r\n".join(kept).replace(b'{"id":"batch', b'{"id": "batch'))
    assert answers(await run(tmp_path)) == unbroken


async def test_an_input_that_changes_during_the_run_stops_it(tmp_path):
    with pytest.raises(BatchError, match="changed while it was being read"):
        await run(save(tmp_path, [line()] * 9), max_num_seqs=1, on_row=lambda *_: save(tmp_path, [line()]))


@pytest.mark.parametrize(
    "edit, words",
    [
        (lambda whole: b"my notes", "line 1 of .* is not a row"),
        (lambda whole: bytes(100), "line 1 of .* is not a row"),
        (lambda whole: b'{"id":"1"}\n', "line 1 of .* is not a row"),
        (lambda whole: whole + b"my notes", "line 11 of .* is not a row"),
        (lambda whole: whole + whole, "line 11 of .* is a copy"),
        (lambda whole: whole.replace(b"_v1_", b"_v2_"), "a later release"),
        (lambda whole: whole.replace(b"_v1_", b"_v1_0")[:-5], "another input"),
        (lambda whole: whole.replace(b"_model_", b"_other_")[:-5], "another model"),
        (lambda whole: whole.replace(b"_settings_", b"_other_")[:-5], "other settings"),
    ],
)
async def test_a_file_that_is_not_this_runs_output_is_left_as_it_is(tmp_path, unbroken, edit, words):
    (tmp_path / "out.jsonl").write_bytes(before := edit((tmp_path / "whole.jsonl").read_bytes()))
    with pytest.raises(BatchError, match=words):
        await run(tmp_path)
    assert (tmp_path / "out.jsonl").read_bytes() == before


async def test_an_input_that_differs_in_one_letter_is_another_input(tmp_path):
    await run(save(tmp_path, [line(prompt="a")]))
    with pytest.raises(BatchError, match="another input"):
        await run(save(tmp_path, [line(prompt="b")]))


async def test_two_runs_cannot_share_an_output(tmp_path):
    with (
        open_input(save(tmp_path, [line()]) / "in.jsonl", 1024) as source,
        open_output(tmp_path / "out.jsonl", source),
        pytest.raises(BatchError, match="another run is writing"),
    ):
        await run(tmp_path)


def digest_of(folder, generation=None):
    config = ModelConfig(49152, 576, 1536, 30, 9, 3, 64, 8192, 1e-5, True, Rope())  # only the files are hashed
    return model_digest(
        Checkpoint(folder, folder, config, generation or GenerationConfig(), (folder / "weights",)), Options()
    )


def settings(names=("m",), http=None, **options):
    return settings_digest(names, Options(**options), ServerOptions(**http or {}))


def test_a_model_is_its_files_wherever_they_are(tmp_path):
    folder = shutil.copytree(VERSION_1 / "model", tmp_path / "moved")
    (folder / "out.jsonl").write_text("{}")
    digests = [digest_of(folder)]
    assert digests == [digest_of(VERSION_1 / "model")]
    for name in ("weights", "config.json", "tokenizer.json", "chat_template.jinja"):
        (folder / name).write_text(f"another {name}")
        digests.append(digest_of(folder))
    assert len({*digests, digest_of(folder, GenerationConfig(temperature=0.5))}) == 6


def test_adapters_count_by_their_names_and_content(tiny_llama, tmp_path):
    def digest(model=tiny_llama, **modules):
        options = Options(enable_lora=True, lora_modules=modules)
        return model_digest(find_checkpoint(str(model), options), options), settings_digest(
            ["m"], options, ServerOptions()
        )

    first, second = (save_adapter(tiny_llama, tmp_path / str(seed), seed=seed) for seed in (0, 1))
    assert digest(a=first) == digest(a=shutil.copytree(first, tmp_path / "moved"))
    assert (
        len({digest(), digest(a=first), digest(b=first), digest(a=second), digest(first), digest(second)}) == 6
    )


def test_only_settings_that_change_answers_make_another_run(tmp_path):
    assert {*attrs.fields_dict(Options), *attrs.fields_dict(ServerOptions)} >= MAY_DIFFER
    assert settings() == settings(seed=0, max_num_seqs=3, num_threads=1, http={"log_format": "json"})
    others = [settings(seed=1), settings(dtype="float32"), settings(["n"]), settings(max_model_len=99)]
    others.append(settings(http={"reasoning_parser": "none"}))
    for template in "ab":
        (tmp_path / "template").write_text(template)
        others.append(settings(chat_template=str(tmp_path / "template")))
    assert len({settings(), *others}) == 8


def test_an_output_of_version_1_goes_on_with_the_same_seeds(tmp_path):
    path = shutil.copy(VERSION_1 / "out.jsonl", tmp_path / "out.jsonl")
    model = digest_of(VERSION_1 / "model", GenerationConfig(eos_token_id=[2], temperature=0.5))
    with open_input(VERSION_1 / "in.jsonl", 1024) as source, open_output(path, source) as output:
        output.resume(Origin(source.digest, model, settings(seed=1, dtype="float32")))
    assert [output.has(number) for number in (1, 3, 4, 5)] == [True, True, True, False]
    assert (output.num_rows, output.num_failed, len(rows_in(tmp_path))) == (3, 2, 3)
    assert Line(5, 3, b"{}").seed(1, msgspec.Raw(b'"c"')) == 3617190898542967260
