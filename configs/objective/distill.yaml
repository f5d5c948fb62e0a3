# Distillation: the KL divergence from objective.teacher's next-token distribution.
name: distill
