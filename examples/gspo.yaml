# GSPO (arXiv:2507.18071): one ratio for a whole completion, clipped tightly.
rlhf_type: grpo
model: Qwen/Qwen2.5-1.5B-Instruct
dataset: open-r1/DAPO-Math-17k-Processed
system: Reason step by step, and put the final answer in \boxed{}.
reward_funcs: accuracy

importance_sampling_level: sequence
epsilon: 3e-4
epsilon_high: 4e-4
beta: 0

# A step is 8 problems with 8 solutions each.
num_generations: 8
per_device_train_batch_size: 4
gradient_accumulation_steps: 16
max_completion_length: 2048
temperature: 1.0
learning_rate: 1e-5
num_train_epochs: 1

# A rollout lasts four steps. On fresh samples the ratio is 1, and nothing above would act.
steps_per_generation: 64
