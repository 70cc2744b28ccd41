"""The official checkpoints, against outputs that transformers' own tests record for them. Run with `-m hub`."""

import pytest
import torch
from tiny import ours
from transformers import AutoTokenizer

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("no_grad")]


def test_ernie_answers_as_recorded():
    name = "baidu/ERNIE-4.5-0.3B-PT"
    model, tokenizer = ours(name, torch.bfloat16, device_map="auto"), AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": "Hey, are you conscious? Can you talk to me?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
    answer = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(answer).strip().startswith("Hey! I'm here to help you with whatever you need.")


def test_exaone_gives_the_recorded_mean_logits(tmp_path):
    model = ours("LGAI-EXAONE/EXAONE-4.0-32B", torch.bfloat16, device_map="auto", offload_folder=tmp_path)
    means = model(torch.tensor([[405, 7584, 79579, 76636, 2907, 94640, 373]])).logits[0].float().mean(-1).cpu()
    recorded = torch.tensor([22.1993, 8.5845, 10.0401, 12.4262, 9.3112, 29.7933, 8.2628])
    torch.testing.assert_close(means, recorded, rtol=0.02, atol=0)  # the record is itself a bfloat16 result
