"""Trains a Llama-style model by group relative policy optimisation (GRPO), on sums whose answers can be checked.

    python -m examples.grpo

The replies come from the engine of `examples/serve/`, and the model is in `examples/llama/`.

    task.py        The questions and the reward. Replace these to train on a task of your own.
    objective.py   Packs the replies behind one copy of their prompt, and computes the loss.
    __main__.py    The command line and the training loop.
"""
