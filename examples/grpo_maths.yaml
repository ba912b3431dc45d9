# GRPO on maths problems: one reward for the right answer, and a smaller one for the layout.
rlhf_type: grpo
model: Qwen/Qwen2.5-1.5B-Instruct
dataset: DigitalLearningGmbH/MATH-lighteval
split_dataset_ratio: 0.01
system: Reason inside <think></think>, then give the final answer inside <answer></answer>.
reward_funcs: [accuracy, format]
reward_weights: [1, 0.2]
log_completions: true

# A step is 8 problems with 8 solutions each.
num_generations: 8
per_device_train_batch_size: 4
gradient_accumulation_steps: 16
max_completion_length: 2048
temperature: 1.0
learning_rate: 1e-5
num_train_epochs: 1
