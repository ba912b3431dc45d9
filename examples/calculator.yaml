# Maths with a calculator, which the model calls in its chat template's own form.
rlhf_type: grpo
model: Qwen/Qwen2.5-1.5B-Instruct
dataset: DigitalLearningGmbH/MATH-lighteval
system: Use the calculator for arithmetic. Put your final answer in \boxed{}.
external_plugins: examples/turns/calculator.py
tools: calculate
max_turns: 6
reward_funcs: accuracy

num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 8
max_completion_length: 384
num_train_epochs: 1
