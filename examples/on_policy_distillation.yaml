# On-policy distillation: the student writes, and moves toward the teacher's distribution at each of its own tokens.
rlhf_type: gkd
model: Qwen/Qwen2.5-1.5B-Instruct
teacher_model: Qwen/Qwen2.5-7B-Instruct
dataset: open-r1/DAPO-Math-17k-Processed

lmbda: 1
beta: 1  # KL(student, teacher)

per_device_train_batch_size: 4
gradient_accumulation_steps: 8
max_completion_length: 2048
temperature: 1.0
num_train_epochs: 1
