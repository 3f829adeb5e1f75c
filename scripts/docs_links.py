"""A MkDocs hook that adds README.md and CHANGELOG.md to the site, so that their links are checked too.

Links are written for the repository's layout, so that they work on a git host. This hook points them at the site.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

# They have a folder of their own, so that a link which is broken in the repository can't hit a page by chance.
ROOT_PAGES = {"project/readme.md": "README.md", "project/changelog.md": "CHANGELOG.md"}
_CODE_OR_LINK = re.compile(r"(`+).+?\1|(?P<label>!?\[(?P<text>[^][]*)\])\((?P<path>[^)#\s]+)(?P<anchor>#\S*?)?\)", re.S)


def on_files(files: Files, config: MkDocsConfig) -> None:
    root = Path(config.docs_dir).parent
    for uri, name in ROOT_PAGES.items():
        files.append(File.generated(config, uri, abs_src_path=str(root / name)))


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    uris = {Path(str(file.abs_src_path)).resolve(): file.src_uri for file in files}
    folder = Path(str(page.file.abs_src_path)).parent

    def relink(link: re.Match[str]) -> str:
        target = link["path"] and (folder / link["path"]).resolve()
        if not (target and target.exists()):  # code, a web address, or a broken link that MkDocs will report
            return link[0]
        if target not in uris:  # a file such as LICENSE, which the site doesn't hold
            return link["text"]
        path = os.path.relpath(uris[target], Path(page.file.src_uri).parent)
        return f"{link['label']}({path}{link['anchor'] or ''})"

    return _CODE_OR_LINK.sub(relink, markdown)
