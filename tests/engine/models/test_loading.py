import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

import creche
from creche.engine.machine import resources
from creche.engine.machine.sizing import GIB, size_pool
from creche.engine.memory.paging import Paging
from creche.engine.worker.runner import Runner
from support.checkpoints import (
    edit_config,
    edit_tensors,
    expected_logprobs,
    load,
    logprob_errors,
    save_tiny_llama,
)

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.model
@pytest.mark.parametrize(
    "saved, old_spelling, options",
    [
        ({"shard_size": "50KB"}, False, {"kernels": "reference"}),
        ({"dtype": torch.float16, "tie_word_embeddings": True, "head_dim": 20}, False, {"kernels": "portable"}),
        ({"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 500.0}}, True, {}),
        (
            {
                "dtype": torch.bfloat16,
                "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0},
            },
            False,
            {},
        ),
    ],
    ids=["sharded", "tied fp16", "llama3 rope", "linear rope"],
)
@pytest.mark.usefixtures("preloaded")
async def test_a_checkpoint_in_a_folder_matches_transformers(tmp_path, saved, old_spelling, options):
    folder = save_tiny_llama(tmp_path, **saved)
    if old_spelling:
        rope = dict(saved["rope_parameters"])
        edit_config(folder, rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    prompt = torch.randint(263, (150,)).tolist()
    sampling = creche.Sampling(max_tokens=30, seed=0, ignore_eos=True, logprobs=3, prompt_logprobs=0)
    async with creche.open_engine(folder, dtype="float32", max_num_batched_tokens=70, **options) as engine:
        result = await engine.generate(prompt, sampling)
    expected = expected_logprobs(folder, prompt + list(result.token_ids))
    assert logprob_errors(result, prompt, expected).max() < 1e-3
    assert [token_id for token_id, _ in result.logprobs[0].top] == expected[149].topk(3).indices.tolist()


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda f: (f / "config.json").unlink(), "cannot read .*config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is not valid"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "safetensors files only"),
        (
            lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]),
            "damaged",
        ),
        (lambda f: edit_config(f, model_type="mamba"), "'mamba' is not supported"),
        (lambda f: edit_config(f, rope_parameters={"rope_type": "new"}), "rope type 'new'"),
        (lambda f: edit_config(f, num_hidden_layers=3), "no tensor model.layers.2"),
        (lambda f: edit_config(f, num_hidden_layers=1), "extra tensor model.layers.1.*download them again"),
        (
            lambda f: edit_tensors(f, **{"model.layers.0.mlp.up_proj.bias": torch.ones(100)}),
            "extra tensor .*bias",
        ),
        (lambda f: edit_tensors(f, **{"model.norm.weight": torch.ones(72).int()}), "model.norm.weight is I32"),
        (lambda f: edit_config(f, model_type="novel"), "'novel' is not supported.*use one of .*llama"),
        (lambda f: edit_config(f, model_type=None), "names no model_type"),
        (lambda f: edit_config(f, rope_scaling={"type": "new"}), "rope type 'new'"),
        (lambda f: edit_config(f, intermediate_size=99), r"shape \(100, 72\)"),
        (lambda f: edit_config(f, vocab_size=2**40), "not enough memory"),
    ],
)
def test_a_checkpoint_that_cannot_run_gets_one_clear_line(tiny_llama, tmp_path, damage, message):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    damage(folder)
    with pytest.raises(creche.StartupError, match=message) as caught:
        load(folder)
    assert "\n" not in str(caught.value)


def test_tensors_that_change_nothing_and_layers_cut_off_on_purpose_are_not_extra(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    edit_tensors(folder, **{"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)})
    model = load(folder, hf_overrides={"num_hidden_layers": 1, "tie_word_embeddings": True})
    assert len(model.decoder.layers) == 1


def test_a_pickle_is_never_opened(tiny_llama, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = shutil.copytree(tiny_llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Payload()))
    for implementation in ("auto", "transformers"):
        with pytest.raises(creche.StartupError, match="a pickle can run code"):
            load(folder, model_impl=implementation)
    assert not (tmp_path / "ran").exists()


def test_a_gated_repository_names_the_remedy(tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if "/api/" in self.path else 401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()
            file = {
                "type": "file",
                "path": "config.json",
                "rfilename": "config.json",
                "oid": "1" * 40,
                "size": 2,
            }
            body = [file] if "/tree/" in self.path else {"id": "org/gated", "sha": "0" * 40, "siblings": [file]}
            self.wfile.write(json.dumps(body).encode() * (self.command == "GET"))

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-P", "-m", "creche", "doctor", "org/gated"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        hub.shutdown()
    assert done.returncode == 1
    assert "is gated: accept its terms on the hub and set HF_TOKEN" in done.stderr


@pytest.mark.parametrize(
    "dtype, weights, kv",
    [("auto", "bfloat16", "bfloat16"), ("float32", "bfloat16", "float32"), ("half", "float16", "float16")],
)
def test_dtype_sets_the_types_of_weights_and_kv(tmp_path, dtype, weights, kv):
    model = load(save_tiny_llama(tmp_path, torch.bfloat16), dtype=dtype)
    (kv_dtype,) = {layer.dtype for layer in Runner(model).store.layers}
    assert (model.decoder.lm_head.data.dtype, kv_dtype) == (getattr(torch, weights), getattr(torch, kv))


def test_the_pool_takes_half_of_what_is_left_and_no_more_than_could_be_used():
    def size(available_gib, **options):
        return size_pool(
            creche.Options(**options), 1600, Paging(16, 2048), int(available_gib * GIB), GIB, 2**20
        )

    assert size(3.5) == 1024
    assert size(3.5, preemption_mode="swap", swap_space=1) == 512
    assert size(100, max_num_seqs=3) == 300
    with pytest.raises(creche.StartupError, match=r"not enough memory: 1\.40 GiB"):
        size(1.4)
    with pytest.raises(creche.StartupError, match="for --num-gpu-blocks-override"):
        size(2, num_gpu_blocks_override=1000)
    with pytest.raises(creche.StartupError, match="--max-model-len is 1000 but the pool holds 512"):
        size(4, num_gpu_blocks_override=32, max_model_len=1000)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box",
            "sys/fs/cgroup/pod/box/memory.max": "max",
            "sys/fs/cgroup/pod/box/memory.current": "10",
            "sys/fs/cgroup/pod/memory.max": "1000",
            "sys/fs/cgroup/pod/memory.current": "400",
            "sys/fs/cgroup/pod/memory.stat": "anon 250\nactive_file 50\ninactive_file 100",
            "sys/fs/cgroup/pod/box/cpu.max": "50000 100000",
        },
        *(
            {
                "proc/self/cgroup": "0::/box",
                "sys/fs/cgroup/box/memory.max": hard,
                "sys/fs/cgroup/box/memory.high": soft,
                "sys/fs/cgroup/box/memory.current": "250",
                "sys/fs/cgroup/box/cpu.max": "50000 100000",
            }
            for hard, soft in [("max", "1000"), ("2000", "1000"), ("1000", "2000")]
        ),
        {
            "proc/self/cgroup": "4:memory:/not/mounted\n2:cpu,cpuacct:/not/mounted",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "400",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 150",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "only high", "high below max", "max below high", "v1"],
)
def test_a_containers_limits_count(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (resources.available_memory_bytes(tmp_path), resources.available_cores(tmp_path)) == (750, 1)
