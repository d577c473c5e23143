"""Answers many prompts at once with a Llama-style model, on a paged key/value cache.

    python -m examples.serve "Why is the sky blue?" "Name three rivers."

The model is in `examples/llama/`, whose `paged.py` holds every call of jbs. These are the server's own files:

    pages.py        The page allocator, which shares the pages of a common prefix.
    engine.py       The scheduler: continuous batching and chunked prefill.
    display.py      Streams many answers to one terminal or pipe.
    __main__.py     The command line.
"""
