"""Recognize numbers in another notation: quantities typed as text, and dates typed as integers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from choicezoo.utils.typing import FloatArray

_DIGITS = r"[\d.,'\u2019\s]*"  # with any thousands separator
_NUMBER = rf"{_DIGITS}\d[\d.,]*(?:[eE][+-]?\d+)?"
_CURRENCY_CODES = (
    "AED|ARS|AUD|BDT|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|ETB|EUR|GBP|GHS|HKD|HUF|IDR|ILS|INR|ISK|"
    "JPY|KES|KRW|LKR|MXN|MYR|NGN|NOK|NZD|PEN|PKR|PLN|RMB|RUB|SAR|SEK|SGD|THB|TRY|TWD|TZS|UAH|UGX|"
    "USD|VND|ZAR|RM|S/"
)
_CURRENCY_NAMES = "bs|dhs?|euros?|eur|gbp|usd|s?fr|ft|kč|[dns]?kr|[ktu]sh|lei|rp|rs|tk|zł"
_PREFIX = (
    r"(?i:(?:about|approx|around|ca|circa)\.?\s*)?"
    rf"(?:[A-Z]{{3}}\s|R\s|{_CURRENCY_CODES}|(?![A-Z]{{2}}\d)(?i:{_CURRENCY_NAMES}))?\W{{0,3}}"
)
_UNIT = r"\s*(?:[^\d\s]{0,8}|(?i:kilo|milli|centi|mega|giga)[^\d\s]+)"
_RATE = r"(?i:\s*/\s*\w+|\s+(?:per|an?|pro|par|por)\s+\D+|\s+each)"
_QUANTITY = re.compile(
    "|".join(
        [
            rf"{_PREFIX}{_NUMBER}{_UNIT}{_RATE}?\s*",  # kr 5, 5 km a day
            rf"[^\W\d]{{1,4}}\.?\s*\d{_DIGITS}[.,]\d\d",  # Q5.00: any currency, with its cents
            r"-?(?:\d+ days?,? )?\d+(?::\d\d){1,2}(?:[.,]\d+)?(?i:\s*(?:h|hrs?|min))?",  # 0:15
            r"(?i:(?:pt?)?(?:\d+\s*(?:d|h|m|s|days?|hrs?|hours?|std|mins?|minutes?|secs?|seconds?)"
            r"\.?\s*){1,4}\d{0,2})",  # 1 h 30 min, 1h30, PT15M
        ]
    )
)
_MAX_QUANTITY_LENGTH = 60  # characters; it bounds the backtracking of the patterns

_YEAR = r"(19[5-9]\d|20\d\d)"
_MONTH = "(0[1-9]|1[0-2])"
_DAY = r"(0[1-9]|[12]\d|3[01])"
_HOUR = r"([01]\d|2[0-3])"
_MINUTE = r"[0-5]\d"
# strptime format -> (digit count, regular expression for the zero-padded integer)
_DATE_FORMATS = {
    "%Y%m%d": (8, _YEAR + _MONTH + _DAY),
    "%Y%m%d%H": (10, _YEAR + _MONTH + _DAY + _HOUR),
    "%Y%m%d%H%M": (12, _YEAR + _MONTH + _DAY + _HOUR + _MINUTE),
    "%Y%m%d%H%M%S": (14, _YEAR + _MONTH + _DAY + _HOUR + _MINUTE + _MINUTE),
    "%Y%m": (6, _YEAR + _MONTH),
    "%Y%W": (6, _YEAR + r"([0-4]\d|5[0-3])"),
    "%Y%j": (7, _YEAR + r"([0-2]\d\d|3[0-6]\d)"),
    "%y%m%d": (6, r"[1-9]\d" + _MONTH + _DAY),
    "%d%m%Y": (8, _DAY + _MONTH + _YEAR),
    "%m%d%Y": (8, _MONTH + _DAY + _YEAR),
}


def is_numeric_text(labels: Sequence[str]) -> bool:
    """Return whether most of the distinct `labels` are quantities, such as 'R$ 5,00' or '0:15'.

    Names such as 'store 12', and ranges such as '18-24', are the levels of a factor.
    """
    short_labels = [label for label in labels if len(label) <= _MAX_QUANTITY_LENGTH]
    quantity_count = sum(bool(_QUANTITY.fullmatch(label)) for label in short_labels)

    # Any text around a single monetary amount qualifies, if the labels share that text.
    templates = Counter(
        re.sub(r"\d[\d.,]*", "0", label)
        for label in short_labels
        if any(unicodedata.category(character) == "Sc" for character in label)
    )
    price_counts = [
        label_count for template, label_count in templates.items() if template.count("0") == 1
    ]
    return 2 * max([quantity_count, *price_counts]) > len(labels)


def find_date_format(numbers: FloatArray) -> str | None:
    """Return the format of integers that are all dates, such as 20240131, or None.

    Integers that differ in their last two digits alone are evenly spaced either way, so they are
    not reported.
    """
    if numbers.min() < 1e5 or numbers.max() >= 1e14 or (numbers % 1).any():  # 6 to 14 digits
        return None
    if numbers.min() // 100 == numbers.max() // 100:
        return None
    integers = np.unique(numbers).astype(np.int64).tolist()
    for date_format, (digit_count, pattern) in _DATE_FORMATS.items():
        if all(re.fullmatch(pattern, f"{integer:0{digit_count}}") for integer in integers):
            return date_format
    return None
