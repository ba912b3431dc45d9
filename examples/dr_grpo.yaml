# Dr. GRPO (arXiv:2503.20783): no division by a completion's length or by its group's spread.
rlhf_type: grpo
model: Qwen/Qwen2.5-1.5B-Instruct
dataset: open-r1/DAPO-Math-17k-Processed
system: Reason step by step, and put the final answer in \boxed{}.
reward_funcs: accuracy

loss_type: dr_grpo
scale_rewards: none
beta: 0

# A step is 8 problems with 8 solutions each.
num_generations: 8
per_device_train_batch_size: 4
gradient_accumulation_steps: 16
max_completion_length: 2048
temperature: 1.0
learning_rate: 1e-5
num_train_epochs: 1
