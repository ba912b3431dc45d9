rlhf_type: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: output/game/seeds.jsonl
split_dataset_ratio: 0.05
external_plugins: examples/turns/game.py
gym_env: cups

# A step is 4 games, each played 8 times.
num_generations: 8
per_device_train_batch_size: 32
max_completion_length: 12
temperature: 1.0
beta: 0
learning_rate: 5e-4
lr_scheduler_type: constant
gradient_checkpointing: false
max_steps: 30

logging_steps: 1
log_completions: true
output_dir: output/game
