"""The page allocator, with reference counts and prefix caching. It runs on the host and deals only in page numbers."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


class PageAllocator:
    """Hands out pages, and gives sequences that start with the same tokens the same pages for them.

    Only full pages are shared, so no sequence ever appends to a page that it got from another. A page that nobody
    uses is free, but it stays in the cache until it is needed for something else.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self.references = [0] * pages
        self.free = OrderedDict.fromkeys(range(pages))  # An ordered set, with the next page to be reused first.
        self.cache: dict[bytes, int] = {}
        self.keys: dict[int, bytes] = {}

    def allocate(self, prompt: list[int], length: int) -> tuple[list[int], int] | None:
        """Takes the pages for `length` tokens that start with `prompt`, or returns None if too few are free.

        Returns the pages, and the number of leading tokens that are in shared ones. The prompt's other full pages
        enter the cache at once, so the caller must fill them before a later sequence reads them.
        """
        keys = list(self.prefix_keys(prompt[:-1]))  # The last token is always computed, because its logits are needed.
        shared = []
        for key in keys:
            if key not in self.cache:
                break
            shared.append(self.cache[key])
        needed = pages_for(length, self.page_size) - len(shared)
        if needed + sum(page in self.free for page in shared) > len(self.free):
            return None

        for page in shared:
            self.free.pop(page, None)
        fresh = [self.evict() for _ in range(needed)]
        for key, page in zip(keys[len(shared) :], fresh, strict=False):
            self.cache[key], self.keys[page] = page, key
        for page in shared + fresh:
            self.references[page] += 1
        return shared + fresh, len(shared) * self.page_size

    def release(self, pages: list[int]) -> None:
        # A cached page is of no use without those before it, so the later pages are queued for eviction first.
        for page in reversed(pages):
            self.references[page] -= 1
            if self.references[page] == 0:
                self.free[page] = None
                if page not in self.keys:  # It holds nothing worth keeping, so it goes before any cached page.
                    self.free.move_to_end(page, last=False)

    def evict(self) -> int:
        page, _ = self.free.popitem(last=False)
        if page in self.keys:
            del self.cache[self.keys.pop(page)]
        return page

    def prefix_keys(self, tokens: list[int]) -> Iterator[bytes]:
        """A key for each full page. What a page holds depends on all earlier tokens, so the key covers those too."""
        digest = hashlib.sha256()
        for stop in range(self.page_size, len(tokens) + 1, self.page_size):
            digest.update(repr(tokens[stop - self.page_size : stop]).encode())
            yield digest.digest()
