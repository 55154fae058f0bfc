"""Extract indicator attributes from a column of free text."""

from collections.abc import Iterable
from unicodedata import normalize

import pandas as pd
from sklearn.feature_extraction.text import CountVectorizer

from choicezoo.attributes.indicators import IndicatorBuilder
from choicezoo.attributes.list_cells import get_cell_strings, parse_cells
from choicezoo.data.read_table import TableLike
from choicezoo.utils.validation import validate_integer

# Letters and digits, plus the combining marks that \w omits: accents, and Indic vowel signs.
_LETTER_PATTERN = r"(?:[^\W_]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])"
_WORD_PATTERN = rf"{_LETTER_PATTERN}+(?:'{_LETTER_PATTERN}+)*"


def from_text(
    items: TableLike,
    column: str,
    *,
    prefix: str | None = None,
    min_count: int = 2,
    most: int | None = 1000,
    stop_words: str | Iterable[str] | None = None,
    phrases: int = 1,
    like: TableLike | None = None,
) -> pd.DataFrame:
    """Add a 0/1 indicator column for each word in a text column of an item table.

    A word is a sequence of letters and digits, which may contain apostrophes. Case is ignored, and
    words are not stemmed. A word gets no column if it occurs in every item, or in exactly the same
    items as another word.

    Parameters
    ----------
    items : pandas.DataFrame, str or path-like
        The table with one row per item, or the path of its file.
    column : str
        The column of text. A cell is a string, or a list of lines.
    prefix : str, optional
        The start of each new column name, by default ``column`` followed by an underscore. No
        existing column may start with it.
    min_count : int, default 2
        The minimum number of items that must contain a word.
    most : int or None, default 1000
        The maximum number of new columns. The most frequent words are kept, with ties broken
        alphabetically. None sets no limit.
    stop_words : "english" or iterable of str, optional
        The words to ignore.
    phrases : int, default 1
        The maximum n-gram length. With 2, each pair of adjacent words is a candidate too.
    like : pandas.DataFrame, str or path-like, optional
        The result of an earlier call with the same ``prefix``, ``stop_words`` and ``phrases``. The
        new columns are then exactly that table's, whatever their counts.

    Returns
    -------
    pandas.DataFrame
        A copy of ``items`` with one ``int8`` column appended per word or n-gram.

    Raises
    ------
    ValueError
        If a cell cannot be parsed, no word remains, or there would be more than 1,999 new columns.

    Warns
    -----
    AttributesWarning
        If some words get no column.

    Examples
    --------
    >>> import pandas as pd
    >>> import choicezoo as cz
    >>> dishes = pd.DataFrame({"steps": ["Roast them.", "Boil, then roast.", "Boil it."]})
    >>> list(cz.attributes.from_text(dishes, "steps", stop_words="english"))
    ['steps', 'steps_boil', 'steps_roast']
    """
    validate_integer("phrases", phrases, 1)
    if isinstance(stop_words, str) and stop_words != "english":
        raise ValueError(f"stop_words= is 'english' or a list of words, not {stop_words!r}.")
    if stop_words is not None and not isinstance(stop_words, str):
        stop_words = [_normalize_text(word).strip() for word in stop_words]

    builder = IndicatorBuilder.from_arguments(items, column, prefix, min_count, most, like)
    longer_phrases = [name for name in builder.fixed_names or [] if name.count("_") >= phrases]
    if longer_phrases:
        raise ValueError(
            f"like= has the phrase {longer_phrases[0]!r}, which phrases={phrases} cannot find. "
            "Pass the same phrases= and stop_words= as in the first call."
        )

    extract_words = CountVectorizer(
        preprocessor=_normalize_text,
        token_pattern=_WORD_PATTERN,
        stop_words=stop_words,
        ngram_range=(1, phrases),
    ).build_analyzer()
    item_lines = parse_cells(builder.table[column], get_cell_strings)
    item_words = [[word for line in lines for word in extract_words(line)] for lines in item_lines]
    return builder.add_indicator_columns(item_words, "words")


def _normalize_text(text: str) -> str:
    return normalize("NFKC", text).casefold().replace("\u2019", "'")
