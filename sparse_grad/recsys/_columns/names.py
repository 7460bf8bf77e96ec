"""What columns are usually called."""

from __future__ import annotations

import re
import unicodedata

_SYNONYMS = {
    "user": "uid usr customer cust client visitor member account reviewer rater reader listener viewer "
    "player student person shopper buyer",
    "item": "iid movie film product prod asin sku book isbn song track artist article business game anime "
    "video content course recipe app title",
    "rating": "ratings score stars star rate overall vote grade bookrating movierating userrating "
    "starrating reviewscore",
    "label": "labels click clk clicked isclick isclicked target y converted conversion",
}
_AMOUNTS = ("age", "count", "duration", "income", "length", "price", "tenure", "total", "weight", "year")
_ROW_NUMBER = re.compile(r"id|index|idx|row(s|id|no|nr|num|number|names?)?|unnamed0|indexlevel0|no|nr")
_EXPORT_INDEX = re.compile(r"|level_0|Unnamed: 0(\.\d+)?|__index_level_\d+__|row(names|_nr)|\.\.\.1")
_TIME = re.compile(r"(.* )?(timestamp|tstamp|datetime|date|ts)( .*)?|(.* )?(unix|epoch).*|time|.+ed at")
_RECBOLE_TYPE = re.compile(r":(token|float)(_seq)?$")
_LIKES = re.compile(
    r"(is|has|user|do)?(like[ds]?|thumbs?(up)?|recommend(ed)?|votedup|upvoted?|feedback|sentiment|reaction"
    r"|preference|confidence)(type)?"
)
_DISLIKES = re.compile(r"(is|has|user)?(dislike[ds]?|thumbs?down|downvoted?|hated?|notinterested)")
_OUTCOMES = re.compile(
    r"(conver|attribut|purchas|install|subscri|dwell|watch|finish|complet|transact|checkout|(non?)?cl(ic)?k).*"
    r"|buy|bought|order(s|ed)?|sales?|revenue|profit|paid|pay(ment)?|cart|signup|(play|stay|view|read)(ed|time)?"
    r"|like[ds]?|shared?|follow(ed)?|comment(ed)?|forward(ed)?|book(ed|ings?)|event|action|behaviou?r"
)


def _words(name: str) -> list[str]:
    name = _RECBOLE_TYPE.sub("", name)
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W_]+", spaced.casefold())


def simplified(name: str) -> str:
    """`name` without letter case, spaces and punctuation: "User ID" and "user_id" are the same column."""
    return "".join(_words(name))


def rank_as(role: str, name: str) -> int | None:
    """How surely `name` means `role`: 0 is the surest, None is not at all."""
    name = simplified(re.sub(r"[(\[].*", "", name))  # "rating (1-5)"
    stem = re.sub(r"(id|idx)$", "", name) if role in ("user", "item") else name
    synonyms = _SYNONYMS[role].split()
    if stem == role:
        return 0 if stem != name else 1
    if stem != name and stem in synonyms:
        return 2
    return 3 if name in synonyms else None


def is_known_name(name: str) -> bool:
    """Whether `name` is a usual one for any role."""
    return any(rank_as(role, name) is not None for role in _SYNONYMS)


def names_row_number(name: str) -> bool:
    """Whether `name` is what exports call their row numbers."""
    return _ROW_NUMBER.fullmatch(simplified(name)) is not None


def names_export_index(name: str) -> bool:
    """Whether `name` is what pandas, R or Spark calls an index that had no name."""
    return _EXPORT_INDEX.fullmatch(name) is not None


def names_clicks(name: str) -> bool:
    """Whether `name` is that of a column that says if an item was clicked when it was shown."""
    return rank_as("label", name) is not None and not simplified(name).startswith("conver")


def names_title(name: str) -> bool:
    """Whether `name` ends in a word for an item's title."""
    return _words(name)[-1:] in (["title"], ["name"])


def names_vector(name: str) -> bool:
    """Whether `name` has a word for a vector."""
    return any(re.fullmatch(r"emb(ed(ding)?)?s?|vec(tor)?s?", word) for word in _words(name))


def names_likes(name: str) -> bool:
    """Whether `name` is that of a column that says if the user liked the item."""
    return _LIKES.fullmatch(simplified(name)) is not None


def names_dislikes(name: str) -> bool:
    """Whether `name` is that of a column that says if the user disliked the item."""
    return _DISLIKES.fullmatch(simplified(name)) is not None


def names_outcome(name: str) -> bool:
    """Whether `name` has a word for what may follow a click."""
    return any(map(_OUTCOMES.fullmatch, _words(name)))


def names_time(name: str) -> bool:
    """Whether `name` is that of a timestamp."""
    return _TIME.fullmatch(" ".join(_words(name))) is not None or simplified(name) == "timestamp"


def names_id(name: str) -> bool:
    """Whether `name` says that the numbers in its column are codes, not amounts."""
    if declared := _RECBOLE_TYPE.search(name):
        return declared[1] == "token"
    words = _words(name)
    if words and words[-1] in ("id", "ids", "code", "zip", "category"):
        return True
    if words and words[-1] in _AMOUNTS:  # "user (age)"
        return False
    return any(rank_as(role, name) is not None for role in ("user", "item"))
