"""What MkDocs needs to build pages that are written to be read in the repository."""

import os
import re
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from docs.api import for_site  # noqa: E402
from docs.links import DOCS  # noqa: E402

_OUTSIDE = re.compile(r"(?<=\]\()(\.\./[^)#]*)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Give the site a copy of each file outside docs/ that a page links to, as text that a browser will show."""
    for page in list(files.documentation_pages()):
        folder = (DOCS / page.src_uri).parent

        def copied(link: re.Match[str], folder: Path = folder) -> str:
            target = (folder / link[0]).resolve()
            if target.is_relative_to(DOCS) or not target.is_file():
                return link[0]
            uri = f"repository/{target.relative_to(ROOT)}" + ".txt" * (target.suffix != ".ipynb")
            if uri not in files.src_uris:
                files.append(File.generated(config, uri, abs_src_path=str(target)))
            return os.path.relpath(DOCS / uri, folder)

        page.content_string = _OUTSIDE.sub(copied, for_site(page.content_string))
    return files
