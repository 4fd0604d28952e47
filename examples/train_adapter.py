"""Train a LoRA adapter, and load it into a running server. It takes about a minute on a CPU.

pip install peft
creche serve HuggingFaceTB/SmolLM2-135M-Instruct --enable-lora &
python examples/train_adapter.py [URL] [ADMIN_KEY]
"""

import sys
import tempfile

import httpx
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima", "Spain": "Madrid"}
NUM_STEPS = 12


def question(country: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


def train(folder: str) -> None:
    """Teach the model to answer as a pirate."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="right")
    prompts = [
        tokenizer.apply_chat_template(question(country), add_generation_prompt=True, tokenize=False)
        for country in CAPITALS
    ]
    answers = [f"Arr, that be {city}, matey!{tokenizer.eos_token}" for city in CAPITALS.values()]
    batch = tokenizer(prompts, answers, padding=True, return_token_type_ids=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.pop("token_type_ids") == 0, -100)  # only the answers are learnt

    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    for step in range(NUM_STEPS):
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}", file=sys.stderr)
    model.save_pretrained(folder, save_embedding_layers=False)


def main(url: str = "http://localhost:8000", key: str = "") -> None:
    server = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=60)

    def post(path: str, **body: object) -> httpx.Response:
        if (reply := server.post(path, json=body)).is_error:
            sys.exit(f"{path}: {reply.text}")
        return reply

    def ask(model: str) -> None:
        """About a country that is not in the training data."""
        reply = post(
            "/v1/chat/completions", model=model, messages=question("Italy"), temperature=0, max_tokens=12
        )
        print(f"{model}: {reply.json()['choices'][0]['message']['content']}")

    ask(server.get("/v1/models").raise_for_status().json()["data"][0]["id"])
    with tempfile.TemporaryDirectory() as folder:  # the server keeps the adapter, and needs its files only once
        train(folder)
        post("/v1/load_lora_adapter", lora_name="pirate", lora_path=folder, load_inplace=True)
    ask("pirate")


main(*sys.argv[1:])
