# Direct preference optimisation, over pairs and against a reference model.
name: dpo
