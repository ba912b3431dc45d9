rlhf_type: grpo
model: HuggingFaceTB/SmolVLM-256M-Instruct
dataset: output/images/discs.jsonl
split_dataset_ratio: 0.1
external_plugins: examples/images/task.py
reward_funcs: just_the_colour
max_pixels: 262144

# A step is 4 pictures with 8 answers each.
num_generations: 8
per_device_train_batch_size: 32
max_completion_length: 12
temperature: 1.0
beta: 0
learning_rate: 5e-4
lr_scheduler_type: constant
gradient_checkpointing: false
max_steps: 8

logging_steps: 1
log_completions: true
output_dir: output/images
