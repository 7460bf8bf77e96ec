"""Tiny models from `from_pretrained` in `Trainer`, with an evaluation and a checkpoint after each epoch."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

WORDS, LENGTH, EXAMPLES = 300, 6, 64

MODELS = {
    "bert": AutoModelForSequenceClassification,
    "gpt2": AutoModelForCausalLM,  # its output layer shares the table of words
    "llama": AutoModelForCausalLM,
}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def train(name):
    transformers.set_seed(0)
    kind = MODELS[name]
    config = AutoConfig.for_model(name, vocab_size=WORDS, bos_token_id=1, eos_token_id=2, **SIZES)
    kind.from_config(config).save_pretrained("pretrained")
    model = kind.from_pretrained("pretrained", local_files_only=True)  # its weights lie in the mapped file
    examples = [
        {"input_ids": words, "labels": words if kind is AutoModelForCausalLM else words[0] % 2}
        for words in torch.randint(WORDS, (EXAMPLES, LENGTH))
    ]
    arguments = transformers.TrainingArguments(
        "trained",
        use_cpu=True,
        num_train_epochs=2,
        learning_rate=1e-3,
        weight_decay=0.01,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=examples, eval_dataset=examples[:8])
    loss = trainer.train().training_loss
    scores = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    return model, {"losses": [loss], "scores": scores}
