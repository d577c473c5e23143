"""The Llama-style model that the examples `serve`, `finetune` and `grpo` share.

model.py        The layers, in plain JAX. They leave out attention, which is all that the next two files differ in.
packed.py       The model for training, on documents that are packed into one row.
paged.py        The model for generating, on a paged key/value cache.
optimizer.py    A step of Adam, for any loss.
pretrained.py   Reads and writes a Hugging Face model's config and weights.
chat.py         The tokenizer and the chat template.
"""
