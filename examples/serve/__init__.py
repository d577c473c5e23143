"""Answers many prompts at once with a Llama-style model, on a paged key/value cache.

    python -m examples.serve "Why is the sky blue?" "Name three rivers."

The files, in the order in which to read them:

    model.py        One step of the model. It holds every call of `jbs.append_to_pages` and `jbs.paged_attention`.
    pages.py        The page allocator, which shares the pages of a common prefix.
    engine.py       The scheduler: continuous batching and chunked prefill.
    checkpoint.py   Reads a Hugging Face model's config and weights.
    chat.py         The tokenizer and the chat template.
    display.py      Streams many answers to one terminal or pipe.
    __main__.py     The command line.
"""
