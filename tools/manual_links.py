"""MkDocs hooks that let one set of pages serve both a git host and the built manual.

Links are written as paths in the repository. The README becomes the home page, and any other file outside `docs/`
that a page links to is copied into the site. MkDocs reports a link to nothing.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
# Code, which is matched only to be passed over, or the path of a relative link.
LINK = re.compile(r"```.*?```|`[^`]*`|(?<=\]\()(?P<path>[^\s()#:/][^\s()#:]*)(?=[#)\s])", re.DOTALL)


def in_repository(path: str, page: File) -> str:
    """Where a link on the page leads, from the repository's root."""
    source = Path(str(page.abs_src_path)).resolve().relative_to(ROOT.resolve())
    return posixpath.normpath(posixpath.join(source.parent.as_posix(), path))


def in_site(path: str) -> str:
    """The name that MkDocs knows a file of the repository by."""
    return "index.md" if path == "README.md" else path.removeprefix("docs/")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def add(path: str) -> None:
        if (ROOT / path).is_file() and in_site(path) not in files.src_uris:
            files.append(File.generated(config, in_site(path), abs_src_path=str(ROOT / path)))

    add("README.md")
    for page in files.documentation_pages():
        for link in LINK.finditer(page.content_string):
            if link["path"] and not (path := in_repository(link["path"], page)).startswith("../"):
                add(path)
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    def rewrite(match: re.Match[str]) -> str:
        if match["path"]:
            path = in_repository(match["path"], page.file)
            # A missing file is sent out of the site, where MkDocs cannot find another of its name.
            target = in_site(path) if (ROOT / path).is_file() else f"../{path}"
            return posixpath.relpath(target, posixpath.dirname(page.file.src_uri) or ".")
        # In a table's code a git host needs `\|`, whose backslash MkDocs would show.
        return match[0] if match[0].startswith("```") else match[0].replace(r"\|", "|")

    return LINK.sub(rewrite, markdown)
