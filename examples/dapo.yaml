# DAPO (arXiv:2503.14476): a mean over tokens, a higher upper clip, no KL, and only groups that differ in reward.
rlhf_type: grpo
model: Qwen/Qwen2.5-1.5B-Instruct
dataset: open-r1/DAPO-Math-17k-Processed
system: Reason step by step, and put the final answer in \boxed{}.
reward_funcs: [accuracy, soft_overlong]
soft_cache_length: 400

loss_type: dapo
epsilon_high: 0.28
beta: 0
dynamic_sample: true
overlong_filter: true

# A step is 8 problems with 8 solutions each.
num_generations: 8
per_device_train_batch_size: 4
gradient_accumulation_steps: 16
max_completion_length: 2048
temperature: 1.0
learning_rate: 1e-5
num_train_epochs: 1
