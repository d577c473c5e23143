"""Fine-tunes a Llama-style model on text, or on prompts and replies.

    python -m examples.finetune chats.jsonl --out tuned

The model is in `examples/llama/`, whose `packed.py` holds every call of jbs. These are the trainer's own files:

    documents.py     Reads the user's files.
    packing.py       Packs documents into batches of one shape.
    checkpoints.py   Saves and restores a run, with Orbax.
    __main__.py      The command line and the training loop.
"""
