"""`from_tags` and `from_text` convert a column of tags or text to indicator columns."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import choicezoo as cz
from choicezoo.attributes import AttributesWarning, from_tags, from_text

# Fail on an unexpected AttributesWarning, or a scikit-learn deprecation or convergence warning.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")

TAG_LISTS = [["egg", "flour"], ["flour", "olive oil"], [], ["egg"]]
EXPECTED_INDICATORS = {"t_egg": [1, 0, 0, 1], "t_flour": [1, 1, 0, 0], "t_olive_oil": [0, 1, 0, 0]}


def make_catalog(cells):
    return pd.DataFrame({"item": range(len(cells)), "t": pd.Series(cells, dtype=object)})


def get_indicators(table):
    """Return the columns that were appended to the two of `make_catalog`, as lists."""
    return table.iloc[:, 2:].to_dict("list")


CELL_FORMATTERS = {
    "lists": list,
    "tuples": tuple,
    "sets": set,
    "arrays": np.array,
    "pipes": "|".join,
    "commas": ", ".join,
    "semicolons": " ; ".join,
    "lines": "\r\n".join,
    "python": str,
    "printed tuples": lambda tags: str(tuple(tags)),
    "printed sets": lambda tags: str(set(tags)),
    "numpy": lambda tags: str(np.array(tags)),
    "json": json.dumps,
    "r": lambda tags: f"c({json.dumps(tags)[1:-1]})" if tags else "character(0)",
    "unquoted": lambda tags: f"[{', '.join(tags)}]",
    "postgres": lambda tags: (
        "{" + ",".join(f'"{tag}"' if " " in tag else tag for tag in tags) + "}"
    ),
}


@pytest.mark.parametrize("format_name", CELL_FORMATTERS)
def test_from_tags_is_invariant_to_cell_format(format_name):
    items = make_catalog(list(map(CELL_FORMATTERS[format_name], TAG_LISTS)))

    assert get_indicators(from_tags(items, "t")) == EXPECTED_INDICATORS
    assert list(items) == ["item", "t"]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_from_tags_reads_lists_from_files(suffix, tmp_path):
    path = tmp_path / f"items.{suffix}"
    write_catalog = getattr(make_catalog(TAG_LISTS), f"to_{suffix.replace('xlsx', 'excel')}")
    write_catalog(path, index=False)

    assert get_indicators(from_tags(path, "t")) == EXPECTED_INDICATORS


def test_from_tags_normalizes_case_whitespace_duplicates_and_blanks():
    cells = [" EGG |Flour||egg", ["flour ", None, "Olive\u00a0 Oil", ""], np.nan, "['Egg', nan]"]

    assert get_indicators(from_tags(make_catalog(cells), "t")) == EXPECTED_INDICATORS


def test_from_tags_gives_special_characters_distinct_terms():
    tags = ["C", "C++", "C#", "A-", "1-2", "1 2", "Cre\u0300me", "寿司", "a`b\\", "(none)", "x:y"]
    names = ["c", "c++", "c#", "a-", "1-2", "1_2", "crème", "寿司", "a'b/", "(none)", "x:y"]

    items = from_tags(make_catalog([*tags, None]), "t")
    assert np.array_equal(items[[f"t_{name}" for name in names]], np.eye(12, 11))

    table = pd.DataFrame({"who": np.arange(12) % 2, "item": range(12)})
    data = cz.ChoiceData.from_picks(table, person="who", item="item", items=items)
    terms = cz.MNL("columns('t_*')").estimate(data).params["term"]
    assert list(terms.to_numpy()) == ["Intercept", *sorted(f"t_{name}" for name in names)]


@pytest.mark.parametrize(
    ("cell", "separator", "expected_tags"),
    [
        ("cheese (hard, grated), egg", None, ["cheese_(hard,_grated)", "egg"]),
        ('"salt, coarse", egg', None, ["salt,_coarse", "egg"]),
        ('9" pan, 8" tin', None, ['9"_pan', '8"_tin']),
        ("salt, coarse|egg", "|", ["salt,_coarse", "egg"]),
        ("AC/DC|rock", None, ["ac/dc", "rock"]),
        ("pop/rock", "/", ["pop", "rock"]),
        ("pop rock", " ", ["pop", "rock"]),
        ("band and brass", " and ", ["band", "brass"]),
        ("[rec]|[adult]", None, ["[rec]", "[adult]"]),
        (str(["baker's yeast", 'a "b", c\'s']), None, ["baker's_yeast", 'a_"b",_c\'s']),
        (json.dumps(["café", "🍕"]), None, ["café", "🍕"]),
        ("[egg; flour]", None, ["egg", "flour"]),
        ("{egg,NULL}", None, ["egg"]),
        ("[3, 14.0]", None, ["3", "14"]),
        (7.0, None, ["7"]),
    ],
)
def test_from_tags_splits_cell(cell, separator, expected_tags):
    expected = pd.DataFrame(1, [0], [f"t_{tag}" for tag in expected_tags])

    actual = from_tags(make_catalog([cell]), "t", sep=separator, like=expected)

    assert get_indicators(actual) == expected.to_dict("list")


def test_from_tags_warns_about_omitted_and_merged_tags():
    cells = ["all|a|b|sci-fi|rare", "all|a|b|Sci Fi", "all|a|b|z", "all|z|sci_fi", "all"]

    with pytest.warns(AttributesWarning) as warning_records:
        table = from_tags(make_catalog(cells), "t", prefix="g_", min_count=2, most=2)

    assert get_indicators(table) == {"g_a": [1, 1, 1, 0, 0], "g_sci_fi": [1, 1, 0, 1, 0]}
    (warning,) = warning_records
    assert warning.filename == __file__
    for pattern in (
        "on every item.*: 'all'",
        r"same items as another: 'b' \(as 'a'\)",
        "most=2 most frequent: 'z'",
        "min_count=2 items: 'rare'",
        "Merged: 'sci fi' = 'sci-fi' = 'sci_fi'",
    ):
        assert re.search(pattern, str(warning.message))


def test_from_tags_reuses_columns_of_like_table(tmp_path):
    path = tmp_path / "old.csv"
    from_tags(make_catalog(TAG_LISTS), "t").to_csv(path, index=False)

    with pytest.warns(AttributesWarning, match="not in like=: 'kale'"):
        new_table = from_tags(make_catalog(["Olive oil|kale|egg", "egg"]), "t", like=path)
    untagged_table = from_tags(make_catalog([None]), "t", like=path)

    assert get_indicators(new_table) == {"t_egg": [1, 1], "t_flour": [0, 0], "t_olive_oil": [1, 0]}
    assert get_indicators(untagged_table) == {name: [0] for name in EXPECTED_INDICATORS}


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["a|b", "c, d"], {}, r"'c, d' in row 2.*ambiguous.*'\|' in row 1.*',' in row 2. Pass sep"),
        (["a", "pop/rock"], {}, "'pop/rock' in row 2.*ambiguous.*sep='/'"),
        (["['a']", "['a', 'b"], {}, "in row 2.*truncated"),
        (["['a' 'b' ... 'z']"], {}, "truncated"),
        (["[a, b, ...]"], {}, "truncated"),
        (['[{"id": 1, "name": "a"}]'], {}, "nested"),
        (['{"egg": 2, "flour": 1}'], {}, "nested"),
        ([[{"name": "a"}]], {}, "nested"),
        (["['a', len('b')]"], {}, "wrongly quoted"),
        ([pd.Timestamp("2020-01-02")], {}, "neither text nor numbers"),
        ([3.14], {}, "'3.14' in row 1.*dtype=str"),
        ([None, " "], {}, "'t' holds no tags"),
        (["a", "a"], {}, "No tags of column 't' remain.*every item"),
        ([f"n{index}" for index in range(2000)], {}, "2,000 columns.*Pass most="),
        (TAG_LISTS, {"prefix": "it"}, "already has 'item'.*another prefix="),
        (TAG_LISTS, {"prefix": ""}, "prefix= must"),
        (TAG_LISTS, {"min_count": 0.1}, "min_count= must"),
        (TAG_LISTS, {"most": 0}, "most= must"),
        (TAG_LISTS, {"sep": ""}, "sep= is"),
        (TAG_LISTS, {"like": make_catalog(TAG_LISTS)}, "like= has no column that starts with 't_'"),
        (TAG_LISTS, {"column": "T"}, "Unknown column 'T'.*Did you mean 't'"),
    ],
)
def test_from_tags_rejects_invalid_input(cells, options, message):
    with pytest.raises(ValueError, match=message):
        from_tags(make_catalog(cells), **{"column": "t"} | options)


TEXTS = ["Roast the chef\u2019s ham.", ["ROAST 2", "ham hocks"], "The chef's 2 pies, roast", None]


def test_from_text_creates_word_indicators():
    with pytest.warns(AttributesWarning, match=r"(?s)'the' \(as \"chef's\"\).*'hocks', 'pies'"):
        table = from_text(make_catalog(TEXTS), "t")
    non_ascii_table = from_text(make_catalog(["पनीर", "Straße", ""]), "t", min_count=1)

    assert get_indicators(table) == {
        "t_2": [0, 1, 1, 0],
        "t_chef's": [1, 0, 1, 0],
        "t_ham": [1, 1, 0, 0],
        "t_roast": [1, 1, 1, 0],
    }
    assert list(get_indicators(non_ascii_table)) == ["t_strasse", "t_पनीर"]


def test_from_text_applies_phrases_and_stop_words():
    items = make_catalog(["the sour cream", "Sour the plum", "cream pie", "sour-cream", "the end"])

    with pytest.warns(AttributesWarning, match="'cream_pie', 'end', 'pie', 'plum', 'sour_plum'"):
        table = from_text(items, "t", phrases=2, stop_words="english")
    assert list(get_indicators(table)) == ["t_cream", "t_sour", "t_sour_cream"]

    filtered_table = from_text(items, "t", stop_words=["The", "sour", "pie", "plum", "end"])
    assert list(get_indicators(filtered_table)) == ["t_cream"]

    new_items = make_catalog(["Sour cream!", ["sour", "cream"]])
    assert from_text(new_items, "t", phrases=2, like=table)["t_sour_cream"].tolist() == [1, 0]

    with pytest.raises(ValueError, match=r"'sour_cream'.*same phrases="):
        from_text(new_items, "t", like=table)
    with pytest.raises(ValueError, match="'english' or a list"):
        from_text(items, "t", stop_words="french")
