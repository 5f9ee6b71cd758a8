"""The public surface is the listed one, and keeps all that any release had.

To add to it: python -m tests.package.test_public_api. A release's own list is never rewritten.
"""

import re
from pathlib import Path

import pytest

from tests.package.surface import as_text, surface
from tests.support import RELEASES

LISTED = Path(__file__).with_name("public_api.txt")


def parameters(text):
    """Splits a parameter list at the commas outside brackets."""
    parts, depth = [""], 0
    for letter in text:
        depth += (letter in "([{") - (letter in ")]}")
        if letter == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += letter
    return [part.strip() for part in parts if part]


def parse(line):
    """A line's name with its result type, and its positional and keyword-only parameters."""
    call = re.fullmatch(r"([\w.:]+)\((.*?)\)( -> .*)?", line)
    if not call:
        return line, [], []
    listed = parameters(call[2])
    star = next((i for i, p in enumerate(listed) if p.startswith("*")), len(listed))
    return call[1] + (call[3] or ""), listed[:star], [p for p in listed[star:] if p != "*"]


def still_holds(old, new):
    """Parameters may only gain defaults, or be added with them after the positional ones."""
    (name, positional, keywords), (new_name, new_positional, new_keywords) = parse(old), parse(new)
    added = new_positional[len(positional) :] + [p for p in new_keywords if p not in keywords]
    # A stored program passes an operator's arguments by place, keyword-only ones too.
    in_order = "::" not in name or new_keywords[: len(keywords)] == keywords
    return (
        name == new_name
        and len(new_positional) >= len(positional)
        and all(
            p in (q, q.partition("=")[0]) for p, q in zip(positional, new_positional, strict=False)
        )
        and set(keywords) <= set(new_keywords)
        and in_order
        and all("=" in p or p.startswith("*") for p in added)
    )


@pytest.mark.parametrize(
    ("old", "new", "holds"),
    [
        ("a::f(Tensor x) -> Tensor", "a::f(Tensor x, int[] n=[1, 2]) -> Tensor", True),
        ("a::f(Tensor x) -> Tensor", "a::f(Tensor x, int n) -> Tensor", False),
        ("a::f(Tensor x) -> Tensor", "a::f(int n=0, Tensor x) -> Tensor", False),
        ("a::f(Tensor x) -> Tensor", "a::f(Tensor x) -> (Tensor, Tensor)", False),
        ("a.f(x, *, b=1)", "a.f(x, y=(0, 0), *, a=None, b=1)", True),
        ("a.f(x, *, b=1)", "a.f(x, *, b=2)", False),
        ("a.f(x, *, b=1)", "a.f(x, *, b=1, c)", False),
        ("a.f(x, y=0)", "a.f(x, *, y=0)", False),
        ("a.f(x)", "a.f(points)", False),
        ("a.f(x, y)", "a.f(x, y=None)", True),
        ("a.f(x, y=None)", "a.f(x, y)", False),
        ("a.f(x)", "a.f", False),
    ],
)
def test_what_may_change(old, new, holds):
    assert still_holds(old, new) == holds


def test_surface_is_the_listed_one():
    assert surface() == LISTED.read_text("utf-8").splitlines()


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_released_surface_still_holds(release):
    today = {}
    for line in surface():
        today.setdefault(parse(line)[0], []).append(line)
    released = (release / "public_api.txt").read_text("utf-8").splitlines()
    broken = [
        old
        for old in released
        if not any(still_holds(old, new) for new in today.get(parse(old)[0], ()))
    ]
    assert broken == []


if __name__ == "__main__":
    LISTED.write_text(as_text(surface()), "utf-8")
