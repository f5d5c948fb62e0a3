# A reward model, which learns to score the chosen reply of a pair higher.
name: reward
