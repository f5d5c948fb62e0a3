"""The models beside the one that is trained: a reference for preference objectives, and a teacher for distillation."""
