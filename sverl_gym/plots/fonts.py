"""Finding a font on this machine for the characters of users' names that Matplotlib's own lacks, such as Chinese."""

import functools
from collections.abc import Callable, Iterator

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


def with_glyphs[**P](draw: Callable[P, Axes]) -> Callable[P, Axes]:
    """After the plot is drawn, each text on its figure that needs more fonts gets them, behind its own."""

    @functools.wraps(draw)
    def drawn(*args: P.args, **kwargs: P.kwargs) -> Axes:
        ax = draw(*args, **kwargs)
        for text in ax.figure.findobj(Text):
            if not text.get_text().isascii():
                _add_fonts(text)
        return ax

    return drawn


def _add_fonts(text: Text) -> None:
    families = list(text.get_fontfamily())
    own = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
    missing = frozenset(code for code in map(ord, text.get_text()) if code > 127 and not own.get_char_index(code))
    for family, file in _installed() if missing else ():
        if found := missing & _characters(file):
            families, missing = [*families, family], missing - found
        if not missing:
            break
    text.set_fontfamily(list(dict.fromkeys(families)))


def _installed() -> Iterator[tuple[str, str]]:
    """Each family's name and file, sans-serif first. Matplotlib's own list misses newly installed fonts."""
    _register_new_fonts()
    files: dict[str, str] = {}
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: ("Sans" not in font.name, font.name)):
        if font.style == "normal" and not font.name.replace(" ", "").startswith(("LastResort", ".LastResort")):
            files.setdefault(font.name, font.fname)
    yield from files.items()


@functools.cache
def _register_new_fonts() -> None:
    known = {font.fname for font in font_manager.fontManager.ttflist}
    for file in sorted(set(font_manager.findSystemFonts()) - known):
        if _characters(file):
            font_manager.fontManager.addfont(file)


@functools.lru_cache(1024)
def _characters(file: str) -> frozenset[int]:
    """What a font can draw: nothing, if its file is gone or holds only bitmaps."""
    try:
        font = FT2Font(file)
        return frozenset(font.get_charmap()) if font.scalable else frozenset()
    except OSError, RuntimeError:
        return frozenset()
