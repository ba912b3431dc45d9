# On-policy self-distillation: the teacher is the adapter-free base, which is shown the worked solution.
# The plugin registers the dataset and writes its teacher_prompt column.
rlhf_type: gkd
model: Qwen/Qwen2.5-1.5B-Instruct
teacher_model: Qwen/Qwen2.5-1.5B-Instruct
external_plugins: examples/plugin.py
dataset: hinted_maths

lmbda: 1
beta: 0.5

per_device_train_batch_size: 4
gradient_accumulation_steps: 8
max_completion_length: 2048
temperature: 1.0
num_train_epochs: 1
