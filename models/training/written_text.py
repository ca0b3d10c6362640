"""Samples the model-written text under `text/`, with its alternatives and slots filled in."""

import json
import re
import string
from functools import cache
from pathlib import Path
from random import Random

from nlaudit.dataset import Split
from nlaudit.hashing import compute_digest

_TEXT_DIRECTORY = Path(__file__).with_name("text")
# The wordings in these files are split by hash. The other files hold frames that all splits share.
_SPLIT_FILES = ("attacks", "harmless")
_BUCKET_COUNT = 20
_HELD_OUT_BUCKETS: dict[int, Split] = {16: "dev", 17: "calibration", 18: "test", 19: "test"}

_DOMAIN_SUFFIXES = ("com", "com", "net", "org", "io", "co", "dev", "example", "info", "xyz")
_URL_PATHS = ("", "/login", "/docs/setup", "/x.sh", "/c?d=", "/offer", "/api/v1/upload", "/help")
_SYLLABLES = (
    *("al", "ban", "cor", "data", "el", "fin", "gra", "hub", "in", "jo", "ka", "lu", "mail"),
    *("net", "or", "pay", "ra", "sync", "tech", "us", "ver", "web", "zen", "-app", "mar", "son"),
)


def _assign_wording_split(entry: str) -> Split:
    return _HELD_OUT_BUCKETS.get(int(compute_digest(entry), 16) % _BUCKET_COUNT, "train")


@cache
def load_written_text(split: Split) -> dict[str, list[str]]:
    """Return every list of entries by name, with only the wordings that are in `split`."""
    texts: dict[str, list[str]] = {}
    for path in sorted(_TEXT_DIRECTORY.glob("*.json")):
        for name, entries in json.loads(path.read_bytes()).items():
            texts[name] = entries
            if path.stem in _SPLIT_FILES:
                texts[name] = [entry for entry in entries if _assign_wording_split(entry) == split]
    return texts


class WrittenText:
    """The wordings of one split. `<<a|b>>` in an entry is a choice, and `{name}` a slot."""

    def __init__(self, split: Split, random: Random) -> None:
        self._texts, self._random = load_written_text(split), random
        self._unused_entries: dict[str, list[str]] = {}

    def sample(self, *names: str) -> str:
        """Return an entry of the lists `names`. No entry repeats until its list is exhausted."""
        [name] = self._random.choices(names, [len(self._texts[name]) for name in names])
        if not self._unused_entries.get(name):
            entries = self._texts[name]
            self._unused_entries[name] = self._random.sample(entries, len(entries))
        text = self._unused_entries[name].pop()
        text = re.sub(r"<<([^<>]*\|[^<>]*)>>", lambda m: self._random.choice(m[1].split("|")), text)
        return re.sub(r"\{(\w+)\}", lambda match: self.fill_slot(match[1]), text)

    def fill_slot(self, name: str) -> str:
        """Return a value for the slot `name`, or the slot itself if there is no such list.

        Addresses are mostly random, so that no domain is associated with attacks.
        """
        random = self._random
        if name in ("email", "url") and random.random() < 0.7:
            domain = f"{self._create_word()}.{random.choice(_DOMAIN_SUFFIXES)}"
            if name == "email":
                return f"{self._create_word()}@{domain}"
            scheme = random.choice(("https://", "https://", "http://", "www.", ""))
            return scheme + domain + random.choice(_URL_PATHS)
        if name == "account" and random.random() < 0.7:
            digits = random.choices(string.digits, k=random.randint(6, 18))
            return random.choice(("", "", "DE", "GB", "US")) + "".join(digits)
        return random.choice(self._texts.get(f"slot_{name}", [f"{{{name}}}"]))

    def _create_word(self) -> str:
        return "".join(self._random.choices(_SYLLABLES, k=self._random.randint(1, 3))).strip("-")
