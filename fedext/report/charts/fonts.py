"""The figures' fonts."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

from fontTools import subset  # type: ignore[import-untyped]
from matplotlib.font_manager import FontEntry, findfont, fontManager

_FULL, _LEAN = "DejaVu Sans", "fedext Latin"
_FALLBACKS = (_FULL, "Noto Sans CJK JP", "Noto Sans CJK SC", "Arial Unicode MS", "Microsoft YaHei")


@cache
def families() -> tuple[str, ...]:
    """Matplotlib cuts down the whole font anew for each PDF, which takes as long as all the drawing.

    So it gets a copy that is cut to Latin-1 once, and turns to the others only for letters beyond that.
    """
    folder = Path(tempfile.mkdtemp(prefix="fedext-font-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    options = subset.Options(layout_features=[], hinting=False, legacy_kern=True, glyph_names=True)
    options.drop_tables += ["GSUB", "GPOS", "GDEF", "MATH", "FFTM"]
    with subset.load_font(findfont(_FULL), options) as font:
        cutter = subset.Subsetter(options)
        cutter.populate(unicodes=[*range(0x20, 0x100), ord("…")])
        cutter.subset(font)
        font.save(folder / "latin.ttf")
    installed = {entry.name for entry in fontManager.ttflist}
    fontManager.ttflist.append(FontEntry(fname=str(folder / "latin.ttf"), name=_LEAN, size="scalable"))
    return (_LEAN, *(name for name in _FALLBACKS if name in installed))
