"""GRPO from Python, with rows and a reward of your own: python examples/train.py [MODEL] [STEPS]"""

import sys

from peft import LoraConfig, get_peft_model

from swift import GRPOConfig, GRPOTrainer, get_model_processor, get_template

TOPICS = ["the sea", "a train", "winter", "bread", "an old friend", "the moon"]


def word_count(completions, words, **kwargs):
    return [-abs(len(text.split()) - wanted) for text, wanted in zip(completions, words, strict=True)]


def main(model_name="HuggingFaceTB/SmolLM2-135M-Instruct", steps=30):
    model, tokenizer = get_model_processor(model_name)
    rows = [{"prompt": f"Describe {topic} in {n} words.", "words": n} for topic in TOPICS for n in (3, 5, 8)]
    config = GRPOConfig(
        loss_type="dapo",
        beta=0,
        per_device_train_batch_size=32,
        max_completion_length=24,
        learning_rate=3e-4,
        max_steps=steps,
    )
    trainer = GRPOTrainer(
        get_peft_model(model, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")),
        reward_funcs=word_count,
        args=config,
        template=get_template(tokenizer),
        train_dataset=rows,
    )
    print(trainer.train()["last_model_checkpoint"])


if __name__ == "__main__":
    main(*sys.argv[1:])
