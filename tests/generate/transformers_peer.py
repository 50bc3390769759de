"""Answers the questions of test_transformers.py, which come as JSON on the input, in a Python that has transformers."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast


def tokenize(folder, prompts, answers):
    """Gives the ids of the prompts and the text of the answers, by the model's class and by the plain one."""

    def results(tokenizer):
        encoded = [
            tokenizer(prompt)
            if isinstance(prompt, str)
            else tokenizer.apply_chat_template(prompt, None, None, None, True)
            for prompt in prompts
        ]
        texts = [tokenizer.decode(answer, skip_special_tokens=True) for answer in answers]
        return {"ids": [each["input_ids"] for each in encoded], "texts": texts}

    return [results(kind.from_pretrained(folder)) for kind in (AutoTokenizer, PreTrainedTokenizerFast)]


def look_up(folder, file, settings, table, prompt, noise):
    """Generates by the settings in that file from a table of logits. Each draw adds the next row of `noise`."""
    config = GPT2Config(vocab_size=len(table), n_embd=2, n_head=1, n_layer=1, bos_token_id=None, eos_token_id=None)
    GPT2LMHeadModel(config).save_pretrained(folder := Path(folder))
    (folder / "generation_config.json").unlink()
    settings = (config.to_dict() if file == "config.json" else {}) | settings
    (folder / file).write_text(json.dumps(settings))
    table, rows = torch.tensor(table), iter(torch.tensor(noise, dtype=torch.float64))

    def draw(chances, num_samples):
        return (chances[0].double().log() + next(rows)).argmax().reshape(1, 1)

    def replace_logits(_, __, given, output):
        output.logits = table[given["input_ids"]]

    model = AutoModelForCausalLM.from_pretrained(folder)
    model.register_forward_hook(replace_logits, with_kwargs=True)
    torch.multinomial = draw
    return model.generate(torch.tensor([prompt]))[0, len(prompt) :].tolist()


def answer(repository, chat, options):
    tokenizer, model = AutoTokenizer.from_pretrained(repository), AutoModelForCausalLM.from_pretrained(repository)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.float().generate(**prompt, **options)[0, prompt["input_ids"].shape[1] :].tolist()
    return [tokens, tokenizer.decode(tokens, skip_special_tokens=True)]


if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), flush=True)
