"""The manual's links lead somewhere, and the messages that it quotes are the product's."""

import re

import pytest

from harness import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
pytestmark = pytest.mark.skipif(not (ROOT / ".ci").exists(), reason="it needs a whole checkout")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_has_a_target():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or anchor in anchors(target), (page, path, anchor)


def test_troubleshooting_quotes_real_messages():
    files = [
        path
        for top in ("client", "command", "server", "shared")
        for path in (ROOT / top).rglob("*")
    ]
    source = "".join(path.read_text() for path in files if path.suffix in (".cpp", ".py", ".in"))
    source = re.sub(r'"\s+f?"', "", source)
    rows = re.findall(
        r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE
    )
    quoted = re.findall(r"`(.*?)`", "".join(rows))
    assert len(quoted) > 20
    assert [message for message in quoted if message not in source] == []
